// The inner loop of every matrix product: a tile of sums held in registers.
//
//   sum[r][c] = sum over k of rows[r][offsets[k]] * panel[k][c]
//
// The left operand is addressed as a row's base plus an offset for k. That one form reads a matrix of any strides,
// and the patches of a convolution, where they lie.
// Needs: pack.h epilogue.h

namespace ce {

struct Tile {
  const float* rows[tile_rows];  // those beyond the last real row repeat it
  Vec sums[tile_rows][panel_vectors];
};

// Where the terms of a row lie, from its base.
struct Terms {
  const int* offsets;
  bool consecutive;  // offsets[k] == k
};

template <int vectors, int together = 1, bool consecutive = false>
CE_OUT_OF_LINE void add_chain(Tile& tile, const int* offsets, long k, long end, const float* panel) {
  const bool first = k == 0;
  Vec sums[tile_rows][vectors];
  const float* rows[tile_rows];
  CE_UNROLLED for (int r = 0; r < tile_rows; ++r) {
    rows[r] = tile.rows[r];
    CE_UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = Vec{};
  }
  panel += k * vectors * lanes;
  do {
    CE_UNROLLED for (int term = 0; term < together; ++term, panel += vectors * lanes) {
      const long offset = consecutive ? k + term : offsets[k + term];
      Vec right[vectors];
      CE_UNROLLED for (int v = 0; v < vectors; ++v) right[v] = load(panel + v * lanes);
      CE_UNROLLED for (int r = 0; r < tile_rows; ++r) {
        const Vec left = splat(rows[r][offset]);
        CE_UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(left, right[v], sums[r][v]);
      }
    }
  } while ((k += together) != end);
  if (!first) {
    CE_UNROLLED for (int r = 0; r < tile_rows; ++r)
      CE_UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] += tile.sums[r][v];
  }
  CE_UNROLLED for (int r = 0; r < tile_rows; ++r)
    CE_UNROLLED for (int v = 0; v < vectors; ++v) tile.sums[r][v] = sums[r][v];
}

// Sets the tile's sums. `depth` is at least 1, and the panel's rows are `width` floats long.
CE_INLINE void multiply_tile(Tile& tile, Terms terms, long depth, const float* panel, long width, Lookahead& lookahead,
                             long chain_length = longest_chain) {
  auto chain = width == lanes ? add_chain<1> : add_chain<2>;
  if constexpr (panel_vectors == 4) {
    if (width > 2 * lanes) chain = width == 3 * lanes ? add_chain<3> : add_chain<4>;
  }
  for (long k = 0, end; k < depth; k = end) {
    lookahead.step();
    end = min(k + chain_length, depth);
    if (terms_at_once > 1 && width == panel_columns && end - k >= terms_at_once) {
      end -= (unsigned long)(end - k) % terms_at_once;
      if (terms.consecutive) add_chain<2, terms_at_once, (terms_at_once > 1)>(tile, nullptr, k, end, panel);
      else add_chain<2, terms_at_once>(tile, terms.offsets, k, end, panel);
    } else {
      chain(tile, terms.offsets, k, end, panel);
    }
  }
}

// offsets[k] = k * stride, up to a whole vector past `depth`.
CE_INLINE Terms strided_terms(int* offsets, long depth, long stride) {
  for (long k = 0; k < depth; k += lanes) *(Ints*)(offsets + k) = (lane_numbers() + int(k)) * int(stride);
  return {offsets, stride == 1};
}

// Writes the sums to outputs[r][column...], after adding what is there if `accumulate`.
CE_OUT_OF_LINE void store_tile(const Tile& tile, float* const* outputs, long rows, long column, long columns,
                               bool accumulate, const Epilogue& epilogue) {
  if (columns == panel_columns) {
    // With short sums, the masks of the general case would be a quarter of the work.
    const Vec low = splat(epilogue.low), high = splat(epilogue.high);
    Vec scale[panel_vectors], shift[panel_vectors];
    CE_UNROLLED for (int v = 0; v < panel_vectors; ++v) {
      scale[v] = epilogue.scale ? load(epilogue.scale + column + v * lanes) : splat(1);
      shift[v] = epilogue.shift ? load(epilogue.shift + column + v * lanes) : Vec{};
    }
    const long ahead = epilogue.ahead, residual = epilogue.residual;
    for (long r = 0; r < rows; ++r) {
      float* const to = outputs[r] + column;
      const float* const added = (const float*)((const char*)to + residual);
      Vec x[panel_vectors];
      CE_UNROLLED for (int v = 0; v < panel_vectors; ++v) x[v] = tile.sums[r][v];
      if (accumulate) {
        CE_UNROLLED for (int v = 0; v < panel_vectors; ++v) x[v] += load(to + v * lanes);
      }
      CE_UNROLLED for (int v = 0; v < panel_vectors; ++v) x[v] = multiply_add(x[v], scale[v], shift[v]);
      if (residual) {
        CE_UNROLLED for (int i = 0; i < panel_columns; i += 16) __builtin_prefetch(added + ahead + i);
        CE_UNROLLED for (int v = 0; v < panel_vectors; ++v) x[v] += load(added + v * lanes);
      }
      CE_UNROLLED for (int i = 0; i < panel_columns; i += 16) __builtin_prefetch(to + ahead + i);
      CE_UNROLLED for (int v = 0; v < panel_vectors; ++v) store(to + v * lanes, clamped(x[v], low, high));
    }
    return;
  }
  for (long v = 0; v * lanes < columns; ++v, column += lanes) {
    const FirstLanes part(columns - v * lanes);
    const ColumnEpilogue finish(epilogue, column, part);
    for (int r = 0; r < rows; ++r) {
      float* to = outputs[r] + column;
      finish.store(to, accumulate ? tile.sums[r][v] + part.load(to) : tile.sums[r][v]);
    }
  }
}

}  // namespace ce
