// The scores of a block of keys, with the queries along the lanes of vectors. A softmax then needs no shuffle, and keys
// and values are the left operands of their products, so they are never transposed.
// Needs: heads.h padded_product.h

namespace ce {

constexpr long most_keys = longest_padded_chain;  // in a block

// Hands out the parts of a thread's scratch memory. From null, it measures them.
struct Parts {
  float* memory;
  long floats = 0;
  CE_INLINE Matrix take(long rows, long stride) {
    const Matrix part{memory + floats, stride, 1};
    return floats += round_up(round_up(rows, tile_rows) * stride, 16), part;
  }
};

CE_INLINE float* row_of(Matrix matrix, long row) { return (float*)matrix.data + row * matrix.row_stride; }

// Multiplies whole vectors of each row by a factor for each column, or else by `factor`.
CE_OUT_OF_LINE void scale_columns(Matrix matrix, long rows, long columns, const float* factors, float factor = 1) {
  for (long column = 0; column < columns; column += lanes) {
    const Vec by = factors ? load(factors + column) : splat(factor);
    float* at = row_of(matrix, 0) + column;
    for (long row = 0; row < rows; ++row, at += matrix.row_stride) store(at, load(at) * by);
  }
}

// to[column][row] = from[row][column]. Rows are filled up to a whole vector with the last. `spare` holds `lanes` rows.
CE_OUT_OF_LINE void widen_transposed(Matrix to, TypedMatrix from, long rows, long columns, Matrix spare) {
  const bool is_ready = from.element == float32 && from.column_stride == 1;
  for (long row = 0; row < rows; row += lanes) {
    const TypedMatrix some = from.from(row, 0);
    if (!is_ready) some.widen(row_of(spare, 0), spare.row_stride, min(lanes, rows - row), columns);
    transpose_strip(row_of(to, 0) + row, to.row_stride, is_ready ? (const float*)some.data : spare.data,
                    is_ready ? some.row_stride : spare.row_stride, rows - row, columns);
  }
}

// The other way.
CE_OUT_OF_LINE void store_transposed(TypedMatrix to, Matrix from, long rows, long columns, Matrix spare) {
  for (long row = 0; row < rows; row += lanes) {
    const long count = min(lanes, rows - row);
    pack(row_of(spare, 0), spare.row_stride, from.from(0, row).transposed(), count, columns);
    to.from(row, 0).set(spare.data, spare.row_stride, count, columns);
  }
}

// scores[key][query], masked. `scaled` has a column for each query, and `widened` a row for each key.
CE_OUT_OF_LINE void find_scores(const AttentionArguments& of, long batch, long head, Range queries, Range keys,
                                Matrix scores, Matrix widened, Matrix scaled, Matrix spare) {
  const long count = queries.size();
  if (of.mask.data)
    widen_transposed(scores, of.mask.of(batch, head).from(queries.begin, keys.begin), count, keys.size(), spare);
  multiply_padded<true>(scores, widened, scaled, keys.size(), of.key_size, count, of.mask.data ? ones.values : nullptr);
  for (long key = max(keys.begin, queries.begin + 1); of.causal && key < keys.end; ++key) {
    float* at = row_of(scores, key - keys.begin);
    for (long query = queries.begin; query < min(key, queries.end); query += lanes, at += lanes)
      store(at, lane_numbers() < int(key - query) ? splat(-infinity) : load(at));
  }
}

}  // namespace ce
