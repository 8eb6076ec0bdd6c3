// The arguments of the matmul routines: float32 operands of any strides, and an output whose rows are contiguous.
// Needs: pack.h epilogue.h

namespace ce {

struct BatchOfMatrices {
  const float* data;
  long batch_stride, row_stride, column_stride;
  CE_INLINE Matrix operator[](long batch) const { return {data + batch * batch_stride, row_stride, column_stride}; }
};

struct MatmulArguments {
  long batches, rows, depth, columns;
  BatchOfMatrices output, left, right;
  long prepacked;  // whether `right` holds panels in place of a matrix
  EpilogueArguments epilogue;
};

// Settles what every way of multiplying has in common, and then calls `multiply`.
CE_INLINE Status run_matmul(MatmulArguments of, Status (*multiply)(const MatmulArguments&, const Epilogue&)) {
  if (of.batches == 0 || of.rows == 0 || of.columns == 0) return done;
  if (of.depth == 0) of.depth = 1, of.prepacked = false, of.left = of.right = {&zero, 0, 0, 0};
  const Scratch constants(2 * of.columns, Scratch::shared_slot);
  if (!constants.data()) return out_of_memory;
  return multiply(of, of.epilogue.prepare(of.output.data, of.columns, 2 * 6 * of.output.row_stride, constants.data()));
}

}  // namespace ce
