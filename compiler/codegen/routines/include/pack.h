// Copying a strided matrix into the dense rows of whole vectors that the inner loops read.
// Needs: simd.h

namespace ce {

// A panel is as many columns of the right-hand matrix as a tile spans.
constexpr int panel_vectors = vector_registers == 32 ? 4 : 2;
constexpr long panel_columns = panel_vectors * lanes;

constexpr int tile_rows = 6;
// Longer sums are added up in pieces. A single chain's rounding error would outgrow that of the BLAS in eager.
constexpr long longest_chain = 128;

// A narrow tile has few multiply-adds for each turn of the loop. Taking four terms in a turn made it a tenth faster on
// a core shared by two threads, and reading no offsets for terms that lie side by side a twentieth more.
constexpr int terms_at_once = panel_vectors == 2 ? 4 : 1;

// The stride of a row in scratch memory: an odd number of cache lines, so that rows fall in different sets.
CE_INLINE long padded_stride(long columns) { return round_up(columns, 16) | 16; }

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

#if defined(__AVX2__) && !defined(__AVX512F__)
// Four elements of eight rows. The loads join the halves of vectors, which spares the slowest round of shuffles.
CE_INLINE void transpose_four(float* to, long to_stride, const float* from, long stride) {
  using Quarter = const float[4];
  Vec x[4];
  CE_UNROLLED for (int r = 0; r < 4; ++r)
    asm("vmovups %1, %x0\n\tvinsertf128 $1, %2, %0, %0"
        : "=&x"(x[r])
        : "m"(*(Quarter*)(from + r * stride)), "m"(*(Quarter*)(from + (r + 4) * stride)));
  const auto low = [](Vec a, Vec b) { return CE_SHUFFLE(a, b, 0, 8, 1, 9, 4, 12, 5, 13); };
  const auto high = [](Vec a, Vec b) { return CE_SHUFFLE(a, b, 2, 10, 3, 11, 6, 14, 7, 15); };
  const Vec pairs[2][2] = {{low(x[0], x[1]), low(x[2], x[3])}, {high(x[0], x[1]), high(x[2], x[3])}};
  CE_UNROLLED for (int i = 0; i < 2; ++i) {
    store(to + 2 * i * to_stride, CE_SHUFFLE(pairs[i][0], pairs[i][1], 0, 1, 8, 9, 4, 5, 12, 13));
    store(to + (2 * i + 1) * to_stride, CE_SHUFFLE(pairs[i][0], pairs[i][1], 2, 3, 10, 11, 6, 7, 14, 15));
  }
}
#endif

// Vector c of `to` gets element c of `count` rows of `from`. Missing rows repeat the last one.
CE_OUT_OF_LINE void transpose_strip(float* to, long to_stride, const float* from, long stride, long count,
                                    long length) {
  long start = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)
  for (; count >= lanes && start + 4 <= length; start += 4, to += 4 * to_stride)
    transpose_four(to, to_stride, from + start, stride);
#endif
  for (; start < length; start += lanes, to += lanes * to_stride) {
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
