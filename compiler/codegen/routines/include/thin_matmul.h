// mm, addmm and bmm with very few rows or columns.
// Needs: matrices.h thin.h

namespace ce {

constexpr long thin_row_block = 16;

CE_OUT_OF_LINE Status thin_matmul(const MatmulArguments& of, const Epilogue& epilogue) {
  // With several passes over it, a block of the right operand has to stay in the cache. The sums always have to.
  const long rows = min(of.rows, thin_row_block);
  const long block = of.right.row_stride == 1 && rows > thin_rows ? 2 * lanes : 4096 / rows / lanes * lanes;
  const long row_blocks = ceil_div(of.rows, rows), matrices = of.batches * row_blocks;
  const double work = 16.0 * matrices * of.depth * of.columns;  // a float from memory costs many multiply-adds
  return parallel_with_scratch(work, 2 * rows * block, [&](int thread, int threads, float* scratch) {
    const long parts = ceil_div(threads, matrices);
    const Range tasks = share(matrices * parts, thread, threads);
    for (long task = tasks.begin; task < tasks.end; ++task) {
      const long batch = task / parts / row_blocks, row = task / parts % row_blocks * rows;
      const Range columns = share(of.columns, task % parts, parts, lanes);
      for (long column = columns.begin; column < columns.end; column += block)
        thin_product((float*)of.output[batch].from(row, 0).data, of.output.row_stride, of.left[batch].from(row, 0),
                     of.right[batch], min(rows, of.rows - row), of.depth, {column, min(column + block, columns.end)},
                     epilogue, scratch);
    }
  });
}

}  // namespace ce

extern "C" int ce_thin_matmul(const ce::MatmulArguments* of) {
  return ce::run_matmul(*of, ce::thin_matmul);
}
