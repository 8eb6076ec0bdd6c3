// Products with very few rows, as in decoding. Reading the right operand is all of their cost, so it is not packed.
// Needs: matrices.h thin.h

namespace ce {

constexpr long most_dotted_rows = 16;
constexpr long most_widened_floats = 32 * 1024, most_sums = 4096;  // both stay in the cache

// `finish(batch, rows, columns, sums, stride, spare)` stores a block of sums. `spare` has room for one row of them.
template <class Finish>
CE_INLINE Status multiply_in_place(const Matrices& of, ThinProduct multiply, bool by_dots, const Finish& finish) {
  const long rows = min(of.rows, most_dotted_rows), row_blocks = ceil_div(of.rows, rows);
  const long longest = by_dots ? most_widened_floats / rows / lanes * lanes : most_added_terms;
  const long piece = min(round_up(of.depth, lanes), longest);
  const long block = min(round_up(of.columns, lanes), most_sums / rows / lanes * lanes);
  const long matrices = of.batches * row_blocks;
  const double work = 4.0 * bytes_in(of.right.element) * matrices * of.depth * of.columns;  // memory is that slow
  return parallel_with_scratch(work, rows * (piece + 2 * block), [&](int thread, int threads, float* scratch) {
    float *const left = scratch, *const sums = left + rows * piece, *const totals = sums + rows * block;
    const long parts = ceil_div(threads, matrices);
    const Range tasks = share(matrices * parts, thread, threads);
    for (long task = tasks.begin; task < tasks.end; ++task) {
      const long batch = task / parts / row_blocks, row = task / parts % row_blocks * rows;
      const long count = min(rows, of.rows - row);
      const Range own = share(of.columns, task % parts, parts, lanes);
      for (long column = own.begin; column < own.end; column += block) {
        const long width = min(block, own.end - column), stride = round_up(width, lanes);
        clear(sums, count * stride), clear(totals, count * stride);
        for (long k = 0; k < of.depth; k += piece) {
          const long terms = min(piece, of.depth - k);
          if (column == own.begin || piece < of.depth) of.left[batch].from(row, k).widen(left, piece, count, terms);
          multiply(sums, stride, {left, piece, 1}, count, of.right[batch].from(k, column), terms, width);
          carry_over(totals, sums, count * stride);
        }
        finish(batch, {row, row + count}, {column, column + width}, totals, stride, sums);
      }
    }
  });
}

}  // namespace ce
