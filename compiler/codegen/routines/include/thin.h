// Products of a few rows of floats with a matrix of any element type, which is read once, where it lies.
// The rows are filled up to whole vectors with zeros.
// Needs: elements.h pack.h

namespace ce {

constexpr int dotted_rows = vector_registers == 32 ? 4 : 3, dotted_columns = 4;  // taken at once
constexpr long bytes_fetched_ahead = 320;
constexpr long most_added_terms = 128;  // in one call of add_widened_rows, which makes one chain of them

// sums[r][c * apart] += left[r] . (the contiguous column at right + c * step), for `count` rows and up to four columns.
template <Element element, int rows>
CE_OUT_OF_LINE void dot_widened(float* sums, long stride, long apart, Matrix left, long count, const char* right,
                                long step, long depth, long columns, long ahead) {
  constexpr long bytes = bytes_of<element>, line = cache_line / bytes, chain = 64 * lanes;
  const float* lefts[rows];
  const char* rights[dotted_columns];
  CE_UNROLLED for (int r = 0; r < rows; ++r) lefts[r] = left.from(min(r, count - 1), 0).data;
  CE_UNROLLED for (int c = 0; c < dotted_columns; ++c) rights[c] = right + min(c, columns - 1) * step;
  for (long k = 0; k < depth;) {
    Vec partial[rows][dotted_columns] = {};
    const auto add_terms = [&](long at, auto read) __attribute__((always_inline)) {
      Vec x[rows];
      CE_UNROLLED for (int r = 0; r < rows; ++r) x[r] = load_once(lefts[r] + at);
      CE_UNROLLED for (int c = 0; c < dotted_columns; ++c) {
        const Vec y = read(c);
        CE_UNROLLED for (int r = 0; r < rows; ++r) partial[r][c] = multiply_add(x[r], y, partial[r][c]);
      }
    };
    const auto add_vector = [&](long at) __attribute__((always_inline)) {
      const long offset = at * bytes;
      add_terms(at, [&](int c) __attribute__((always_inline)) { return load_widened<element>(rights[c] + offset); });
    };
    const long end = min(k + chain, depth), whole = end / lanes * lanes;
    if (whole < end) {
      Vec rest[dotted_columns];
      for (int c = 0; c < dotted_columns; ++c)
        rest[c] = gather_widened<element>(right + min(c, columns - 1) * step + whole * bytes, end - whole);
      add_terms(whole, [&](int c) __attribute__((always_inline)) { return rest[c]; });
    }
    for (; k + line <= whole; k += line) {
      CE_UNROLLED for (int c = 0; c < dotted_columns; ++c) __builtin_prefetch(rights[c] + k * bytes + ahead);
      _Pragma("GCC unroll 4") for (long i = 0; i < line; i += lanes) add_vector(k + i);
    }
    for (; k < whole; k += lanes) add_vector(k);
    k = end;
    CE_UNROLLED for (int r = 0; r < rows; ++r) {
      const Four four = sums_of_four(partial[r]);
      CE_UNROLLED for (int c = 0; c < dotted_columns; ++c)
        if (r < count && c < columns) sums[r * stride + c * apart] += four[c];
    }
  }
}

// As dot_widened, for a single row and `count` sets of four columns whose length is whole cache lines.
template <Element element>
CE_OUT_OF_LINE void dot_one_row(float* sums, long apart, const float* left, const char* right, long step, long count,
                                long depth) {
  constexpr long bytes = bytes_of<element>, line = cache_line / bytes, chain = 128 * lanes;
  constexpr int ways = line > lanes ? 2 : 1;  // of each sum, or its additions would wait for each other
  const long quarter = apart * step;
  for (; count > 0; --count, ++sums, right += step) {
    for (long k = 0; k < depth;) {
      Vec partial[ways][dotted_columns];
      CE_UNROLLED for (int c = 0; c < dotted_columns; ++c) partial[0][c] = partial[ways - 1][c] = Vec{};
      for (const long end = min(k + chain, depth); k < end; k += line) {
        const char* const at = right + k * bytes;
        CE_UNROLLED for (int c = 0; c < dotted_columns; ++c) __builtin_prefetch(at + c * quarter + bytes_fetched_ahead);
        CE_UNROLLED for (int i = 0; i < line / lanes; ++i) {
          const Vec x = load_once(left + k + i * lanes);
          CE_UNROLLED for (int c = 0; c < dotted_columns; ++c) {
            const Vec y = load_widened<element>(at + c * quarter + i * lanes * bytes);
            partial[i % ways][c] = add_product(partial[i % ways][c], x, y);
          }
        }
      }
      Vec whole[dotted_columns];
      CE_UNROLLED for (int c = 0; c < dotted_columns; ++c)
        whole[c] = ways > 1 ? partial[0][c] + partial[ways - 1][c] : partial[0][c];
      const Four four = sums_of_four(whole);
      CE_UNROLLED for (int c = 0; c < dotted_columns; ++c) sums[c * apart] += four[c];
    }
  }
}

// The four columns that are taken at once come from the four quarters of the matrix. The CPU then sees four long
// streams, which it reads twice as fast as the single one that neighbouring columns make.
template <Element element>
CE_OUT_OF_LINE void dot_all_widened(float* sums, long stride, Matrix left, long rows, TypedMatrix right, long depth,
                                    long columns) {
  const long step = right.column_stride * bytes_of<element>, quarter = ceil_div(columns, dotted_columns);
  // Only the first pass over a column waits for memory, so with several the whole next column is fetched.
  const long ahead = rows > dotted_rows ? max(step, bytes_fetched_ahead) : bytes_fetched_ahead;
  const bool is_plain = rows == 1 && depth * bytes_of<element> % cache_line == 0;
  const long plain = is_plain ? max(0, columns - (dotted_columns - 1) * quarter) : 0;
  dot_one_row<element>(sums, quarter, left.data, right.data, step, plain, depth);
  for (long column = plain, taken = dotted_columns; column < quarter; ++column) {
    while (column + (taken - 1) * quarter >= columns) --taken;
    for (long row = 0; row < rows; row += dotted_rows)
      (rows - row == 1 ? dot_widened<element, 1> : dot_widened<element, dotted_rows>)(
          sums + row * stride + column, stride, quarter, left.from(row, 0), min(dotted_rows, rows - row),
          right.data + column * step, quarter * step, depth, taken, ahead);
  }
}

// sums[r] += sum over k of left[r][k] * right[k], for a right operand whose rows are contiguous.
template <Element element>
CE_OUT_OF_LINE void add_widened_rows(float* sums, long stride, Matrix left, long rows, TypedMatrix right, long depth,
                                     long columns) {
  constexpr int together = 8;
  constexpr long bytes = bytes_of<element>;
  const long next = right.row_stride * bytes, whole = columns / lanes * lanes;
  const long apart = depth / together, step = apart * next;  // far apart, as the columns of dot products are
  for (long turn = 0; turn < apart + depth % together; ++turn) {
    const long terms = turn < apart ? together : 1, k = turn < apart ? turn : turn + (together - 1) * apart;
    const char* const from = right.data + k * next;
    for (long r = 0; r < rows; ++r) {
      float* const to = sums + r * stride;
      const float* const factors = left.from(r, k).data;
      Vec x[together];
      CE_UNROLLED for (int i = 0; i < together; ++i) x[i] = splat(factors[i < terms ? i * apart : 0]);
      for (long column = 0; column < whole; column += lanes) {
        const char* const at = from + column * bytes;
        Vec sum = x[0] * load_widened<element>(at);
        if (terms == together) {
          if (r == 0 && column * bytes % cache_line == 0) {
            CE_UNROLLED for (int i = 0; i < together; ++i) __builtin_prefetch(at + i * step + next);
          }
          CE_UNROLLED for (int i = 1; i < together; ++i)
            sum = multiply_add(x[i], load_widened<element>(at + i * step), sum);
        }
        store(to + column, load(to + column) + sum);
      }
      for (long i = 0; whole < columns && i < terms; ++i) {
        const Vec rest = gather_widened<element>(from + i * step + whole * bytes, columns - whole);
        store(to + whole, multiply_add(splat(factors[i * apart]), rest, load(to + whole)));
      }
    }
  }
}

// Either of them. `stride`, that of the sums, is whole vectors.
using ThinProduct = void (*)(float* sums, long stride, Matrix left, long rows, TypedMatrix right, long depth,
                             long columns);

template <Element element>
CE_INLINE ThinProduct thin_product_for(bool by_dots) {
  return by_dots ? dot_all_widened<element> : add_widened_rows<element>;
}

}  // namespace ce
