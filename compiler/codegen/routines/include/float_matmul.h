// What the float32 matmul routines share: an epilogue.
// Needs: matrices.h epilogue.h

namespace ce {

struct MatmulArguments : Matrices {
  long prepacked;  // whether `right` holds panels in place of a matrix
  EpilogueArguments epilogue;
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
