// What attention and its gradient share: their operands, and the products of one head.
// Needs: tile.h elementary.h

namespace ce {

constexpr float infinity = __builtin_inff();

struct Heads {
  float* data;
  long batch_stride, head_stride, row_stride, column_stride;
  CE_INLINE Matrix of(long batch, long head) const {
    return {data + batch * batch_stride + head * head_stride, row_stride, column_stride};
  }
};

struct AttentionArguments {
  long batches, heads, key_heads;  // several heads may share their keys and values
  long queries, keys, key_size, value_size;
  Heads query, key, value;
  Heads output;     // its rows are contiguous
  Heads logsumexp;  // of each query's scores, as a single column; null if it is not wanted
  Heads mask;       // floats to add to the scores, with contiguous rows; or null
  long causal;      // whether query i sees only the keys up to i
  double given_scale;  // NaN for the usual one

  CE_INLINE float scale() const { return given_scale == given_scale ? given_scale : 1 / __builtin_sqrt(key_size); }
  CE_INLINE long keys_seen_by(long query) const { return causal ? min(keys, query + 1) : keys; }
  CE_INLINE double work() const { return double(batches * heads * queries) * keys * (key_size + value_size); }
  CE_INLINE long longest() const { return round_up(max(max(keys, queries), max(key_size, value_size)), 16); }
};

// A right operand, as pack_panels leaves it.
struct Panels {
  float* data;
  long depth, columns;
  CE_INLINE long floats() const { return round_up(depth * round_up(columns, lanes), 16); }
  CE_INLINE void fill(Matrix from) const { pack_panels(data, from, depth, columns); }
};

// output[rows][columns] (+)= left[rows][depth] . right, for the first terms and columns of `right`.
// Row r is multiplied by factors[r], if there are any.
CE_OUT_OF_LINE void multiply(Matrix output, Matrix left, const Panels& right, long rows, long depth, long columns,
                             bool accumulate, const float* factors, int* offsets) {
  const Terms terms = strided_terms(offsets, depth, left.column_stride);
  Lookahead nothing;
  Tile tile;
  for (long column = 0; column < columns; column += panel_columns) {
    const long width = panel_width(right.columns - column);
    for (long row = 0; row < rows; row += tile_rows) {
      const long count = min(tile_rows, rows - row);
      CE_UNROLLED for (long r = 0; r < tile_rows; ++r) tile.rows[r] = left.from(row + min(r, count - 1), 0).data;
      multiply_tile(tile, terms, depth, right.data + column * right.depth, width, nothing);
      float* to = (float*)output.from(row, 0).data + column;
      if (columns - column >= panel_columns && !accumulate) {
        for (long r = 0; r < count; ++r, to += output.row_stride) {
          const Vec factor = splat(factors ? factors[row + r] : 1);
          CE_UNROLLED for (int v = 0; v < panel_vectors; ++v) store(to + v * lanes, tile.sums[r][v] * factor);
        }
        continue;
      }
      for (long v = 0; v * lanes < min(width, columns - column); ++v) {
        const FirstLanes part(columns - column - v * lanes);
        for (long r = 0; r < count; ++r) {
          float* const at = to + r * output.row_stride + v * lanes;
          const Vec factor = splat(factors ? factors[row + r] : 1);
          part.store(at, multiply_add(tile.sums[r][v], factor, accumulate ? part.load(at) : Vec{}));
        }
      }
    }
  }
}

// The scaled and masked scores of the keys from `key`, of which those before `seen` count.
CE_INLINE Vec masked_scores(const float* scores, const float* mask, long key, long seen, Vec scale) {
  Vec x = load(scores + key) * scale;
  if (mask) x += FirstLanes(seen - key).load(mask + key);
  return lane_numbers() < int(seen - key) ? x : splat(-infinity);
}

CE_INLINE const float* mask_row(const AttentionArguments& of, long batch, long head, long query) {
  return of.mask.data ? of.mask.of(batch, head).from(query, 0).data : nullptr;
}

// The stride of a block of scores: an odd number of cache lines, so that its rows fall in different sets.
CE_INLINE long score_stride(long keys) { return round_up(keys, 16) | 16; }

}  // namespace ce
