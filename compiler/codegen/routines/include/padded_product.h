// Products of small matrices that lie in scratch memory, which is padded so that no tile needs a mask.
// Needs: pack.h

namespace ce {

constexpr long longest_padded_chain = (longest_chain / tile_rows + 1) * tile_rows;

// `across` tells whether the terms of a row of `left` lie side by side. If not, its rows do.
template <int vectors, bool across>
CE_OUT_OF_LINE void multiply_panel(float* to, long to_stride, const float* left, long left_stride, const float* panel,
                                   long panel_stride, long rows, long depth, const float* kept) {
  for (; rows > 0; rows -= tile_rows, left += tile_rows * (across ? left_stride : 1)) {
    Vec sums[tile_rows][vectors];
    CE_UNROLLED for (int r = 0; r < tile_rows; ++r)
      CE_UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = Vec{};
    const float *factors = left, *terms = panel;
    const auto add_term = [&]() __attribute__((always_inline)) {
      Vec right[vectors];
      CE_UNROLLED for (int v = 0; v < vectors; ++v) right[v] = load(terms + v * lanes);
      CE_UNROLLED for (int r = 0; r < tile_rows; ++r) {
        const Vec factor = splat(factors[across ? r * left_stride : r]);
        CE_UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = add_product(sums[r][v], factor, right[v]);
      }
      terms += panel_stride, factors += across ? 1 : left_stride;
    };
    long k = depth;
    if constexpr (vectors == panel_vectors && terms_at_once > 1) {
      for (; k >= terms_at_once; k -= terms_at_once) {
        CE_UNROLLED for (int term = 0; term < terms_at_once; ++term) add_term();
      }
    }
    for (; k > 0; --k) add_term();
    if (kept) {
      CE_UNROLLED for (int v = 0; v < vectors; ++v) {
        const Vec share = load(kept + v * lanes);
        CE_UNROLLED for (int r = 0; r < tile_rows; ++r)
          sums[r][v] = multiply_add(load(to + r * to_stride + v * lanes), share, sums[r][v]);
      }
    }
    CE_UNROLLED for (int r = 0; r < tile_rows; ++r, to += to_stride)
      CE_UNROLLED for (int v = 0; v < vectors; ++v) store(to + v * lanes, sums[r][v]);
  }
}

// For `kept`: all of what is there.
struct Ones {
  float values[panel_columns];
  constexpr Ones() : values{} {
    for (float& value : values) value = 1;
  }
};
constexpr Ones ones;

// to = left . right + kept * to, where `kept` is null, or a factor for each column of a panel. Rows are rounded up to
// whole tiles, and columns to whole vectors. One stride of `left` is 1, and `depth` is at least 1.
template <bool across>
CE_OUT_OF_LINE void multiply_padded(Matrix to, Matrix left, Matrix right, long rows, long depth, long columns,
                                    const float* kept) {
  const long stride = across ? left.row_stride : left.column_stride, chain = even_block(depth, longest_padded_chain);
  for (long column = 0; column < columns; column += panel_columns) {
    const long width = panel_width(columns - column);
    auto multiply = width == lanes ? multiply_panel<1, across> : multiply_panel<2, across>;
    if constexpr (panel_vectors == 4) {
      if (width > 2 * lanes) multiply = width == 3 * lanes ? multiply_panel<3, across> : multiply_panel<4, across>;
    }
    for (long k = 0; k < depth; k += chain)
      multiply((float*)to.data + column, to.row_stride, left.data + (across ? k : k * stride), stride,
               right.data + k * right.row_stride + column, right.row_stride, rows, min(chain, depth - k),
               k ? ones.values : kept);
  }
}

}  // namespace ce
