// What the float32 matmul routines share: an epilogue.
// Needs: matrices.h epilogue.h

namespace ce {

struct MatmulArguments : Matrices {
  long prepacked;  // whether `right` holds panels in place of a matrix
  EpilogueArguments epilogue;
};

// Stores a block of finished sums, `stride` apart.
struct FinishFloats {
  const Matrices& of;
  const Epilogue& epilogue;

  __attribute__((noinline)) void operator()(long batch, Range rows, Range columns, float* sums, long stride,
                                            float* spare) const {
    float* const output = (float*)of.output.floats(batch).from(rows.begin, columns.begin).data;
    for (long column = 0; column < columns.size(); column += lanes) {
      const ColumnEpilogue finish(epilogue, columns.begin + column, columns.size() - column);
      for (long row = 0; row < rows.size(); ++row)
        finish.store(output + row * of.output.row_stride + column, load(sums + row * stride + column));
    }
    epilogue.activate(output, rows.size(), of.output.row_stride, columns.size());
  }
};

// Settles what every way of multiplying has in common, and then calls `multiply`.
CE_INLINE Status run_matmul(MatmulArguments of, Status (*multiply)(const MatmulArguments&, const Epilogue&)) {
  if (of.is_empty()) return done;
  of.prepacked &= of.depth > 0;
  of.give_empty_sums_a_term();
  const Scratch constants(2 * of.columns, Scratch::shared_slot);
  if (!constants.data()) return out_of_memory;
  const long ahead = 2 * tile_rows * of.output.row_stride;
  return multiply(of, of.epilogue.prepare((float*)of.output.data, of.columns, ahead, constants.data()));
}

}  // namespace ce
