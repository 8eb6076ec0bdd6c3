// The inner loop of every matrix product: a tile of sums held in registers.
//
//   sum[r][c] = sum over k of rows[r][offsets[k]] * panel[k][c]
//
// The left operand is addressed as a row's base plus an offset for k. That one form reads a matrix of any strides,
// and the patches of a convolution, where they lie.
// Needs: pack.h epilogue.h

namespace ce {

constexpr int tile_rows = 6;
// Longer sums are added up in pieces. A single chain's rounding error would outgrow that of the BLAS in eager.
constexpr long longest_chain = 128;

struct Tile {
  const float* rows[tile_rows];  // those beyond the last real row repeat it
  Vec sums[tile_rows][panel_vectors];
};

template <int vectors>
CE_OUT_OF_LINE void add_chain(Tile& tile, const int* offsets, long depth, const float* panel, bool first) {
  Vec sums[tile_rows][vectors];
  const float* rows[tile_rows];
  CE_UNROLLED for (int r = 0; r < tile_rows; ++r) {
    rows[r] = tile.rows[r];
    CE_UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = Vec{};
  }
  const int* const end = offsets + depth;
  do {
    const long offset = *offsets;
    Vec right[vectors];
    CE_UNROLLED for (int v = 0; v < vectors; ++v) right[v] = load(panel + v * lanes);
    CE_UNROLLED for (int r = 0; r < tile_rows; ++r) {
      const Vec left = splat(rows[r][offset]);
      CE_UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(left, right[v], sums[r][v]);
    }
    panel += vectors * lanes;
  } while (++offsets != end);
  if (!first) {
    CE_UNROLLED for (int r = 0; r < tile_rows; ++r)
      CE_UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] += tile.sums[r][v];
  }
  CE_UNROLLED for (int r = 0; r < tile_rows; ++r)
    CE_UNROLLED for (int v = 0; v < vectors; ++v) tile.sums[r][v] = sums[r][v];
}

// Sets the tile's sums. `depth` is at least 1, and the panel's rows are `width` floats long.
CE_OUT_OF_LINE void multiply_tile(Tile& tile, const int* offsets, long depth, const float* panel, long width,
                                  Lookahead& lookahead, long chain_length = longest_chain) {
  auto chain = width == lanes ? add_chain<1> : add_chain<2>;
  if constexpr (panel_vectors == 4) {
    if (width > 2 * lanes) chain = width == 3 * lanes ? add_chain<3> : add_chain<4>;
  }
  for (long k = 0; k < depth; k += chain_length) {
    lookahead.step();
    chain(tile, offsets + k, min(chain_length, depth - k), panel + k * width, k == 0);
  }
}

// offsets[k] = k * stride, up to a whole vector past `depth`.
CE_INLINE void strided_offsets(int* offsets, long depth, long stride) {
  for (long k = 0; k < depth; k += lanes) *(Ints*)(offsets + k) = (lane_numbers() + int(k)) * int(stride);
}

// Writes the sums to outputs[r][column...], after adding what is there if `accumulate`.
CE_OUT_OF_LINE void store_tile(const Tile& tile, float* const* outputs, long rows, long column, long columns,
                               bool accumulate, const Epilogue& epilogue) {
  for (long v = 0; v * lanes < columns; ++v, column += lanes) {
    const FirstLanes part(columns - v * lanes);
    const ColumnEpilogue finish(epilogue, column, part);
    CE_UNROLLED for (int r = 0; r < tile_rows; ++r) {
      if (r >= rows) break;
      float* to = outputs[r] + column;
      finish.store(to, accumulate ? tile.sums[r][v] + part.load(to) : tile.sums[r][v]);
    }
  }
}

}  // namespace ce
