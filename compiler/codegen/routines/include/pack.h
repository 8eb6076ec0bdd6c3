// Copying a strided matrix into the dense rows of whole vectors that the inner loops read.
// Needs: simd.h

namespace ce {

// A panel is as many columns of the right-hand matrix as a tile spans.
constexpr int panel_vectors = vector_registers == 32 ? 4 : 2;
constexpr long panel_columns = panel_vectors * lanes;

struct Matrix {
  const float* data;
  long row_stride, column_stride;
  CE_INLINE Matrix from(long row, long column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  CE_INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Memory that the next block of work will read. Packing cold weights waits on memory for a fifth of a transformer's
// time, unless they are fetched a few lines at a time while the block before them is being multiplied.
class Lookahead {
 public:
  CE_INLINE Lookahead() {}
  CE_INLINE Lookahead(Matrix block, long rows, long columns) : run(block.data) {
    if (block.column_stride == 1) runs = rows, length = columns, stride = block.row_stride;
    else if (block.row_stride == 1) runs = columns, length = rows, stride = block.column_stride;
    if (length == stride) length *= runs, runs = 1;
  }
  CE_INLINE void spread_over(long steps) {
    floats_a_step = min(ceil_div(runs * ceil_div(length, 16), max(1, steps)), most_lines_a_step) * 16;
  }

  CE_INLINE void step() {
    if (runs > 0) fetch();
  }

 private:
  static constexpr long most_lines_a_step = 96;  // more would stall the loop that they are meant to overlap

  __attribute__((noinline)) void fetch() {
    for (long budget = floats_a_step; budget > 0 && runs > 0;) {
      const float *line = run + position, *const end = run + min(length, position + budget);
      for (; line < end; line += 16) __builtin_prefetch(line, 0, 2);
      budget -= max(16, line - run - position);
      position = line - run;
      if (position >= length) position = 0, run += stride, --runs;
    }
  }

  const float* run = nullptr;
  long runs = 0, length = 0, stride = 0, position = 0, floats_a_step = 0;
};

// Vector c of `to` gets element c of `count` rows of `from`. Missing rows repeat the last one.
CE_OUT_OF_LINE void transpose_strip(float* to, long to_stride, const float* from, long stride, long count,
                                    long length) {
  for (long start = 0; start < length; start += lanes, to += lanes * to_stride) {
    const FirstLanes part(length - start);
    const float* row = from + start;
    Vec block[lanes];
    CE_UNROLLED for (int r = 0; r < lanes; ++r) {
      block[r] = part.load(row);
      row += r + 1 < count ? stride : 0;
    }
    transpose(block);
    float* target = to;
    CE_UNROLLED for (int r = 0; r < lanes; ++r) {
      if (start + r >= length) break;
      store(target, block[r]);
      target += to_stride;
    }
  }
}

// Writes `rows` rows, `to_stride` apart. Each is filled up to a whole vector with zeros or with copies of its end.
CE_OUT_OF_LINE void pack(float* to, long to_stride, Matrix from, long rows, long columns) {
  if (from.column_stride == 1) {
    const long whole = columns / lanes * lanes;
    const FirstLanes rest(columns - whole);
    for (const float* row = from.data; rows > 0; --rows, row += from.row_stride, to += to_stride) {
      for (long column = 0; column < whole; column += lanes) store(to + column, load(row + column));
      if (whole < columns) store(to + whole, rest.load(row + whole));
    }
  } else if (from.row_stride == 1) {
    for (long column = 0; column < columns; column += lanes)
      transpose_strip(to + column, to_stride, from.from(0, column).data, from.column_stride, columns - column, rows);
  } else {
    for (long row = 0; row < rows; ++row, to += to_stride)
      for (long column = 0; column < round_up(columns, lanes); ++column)
        to[column] = column < columns ? *from.from(row, column).data : 0;
  }
}

// The floats in a row of the panel that starts with `columns_left` columns to go.
CE_INLINE long panel_width(long columns_left) { return min(panel_columns, round_up(columns_left, lanes)); }

// Packs panel after panel, each `rows` deep.
CE_OUT_OF_LINE void pack_panels(float* to, Matrix from, long rows, long columns) {
  // Where rows are contiguous, a few are taken across all panels, so that memory is read in long runs.
  const long step = from.column_stride == 1 ? 4 : rows;
  for (long row = 0; row < rows; row += step) {
    for (long column = 0; column < columns; column += panel_columns) {
      const long width = panel_width(columns - column);
      pack(to + column * rows + row * width, width, from.from(row, column), min(step, rows - row),
           min(width, columns - column));
    }
  }
}

}  // namespace ce
