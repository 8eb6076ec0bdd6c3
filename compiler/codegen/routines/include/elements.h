// Tensors whose elements may be narrower than float32. They are widened as they are loaded, which loses nothing, and
// rounded to the nearest, ties to even, as they are stored.
// Needs: pack.h

namespace ce {

// In the order of ELEMENTS in lowering/routines.py.
enum Element : long { float32, bfloat16, float16, int8 };

template <Element element> constexpr long bytes_of = element == float32 ? 4 : element == int8 ? 1 : 2;
CE_INLINE long bytes_in(Element element) { return element == float32 ? 4 : element == int8 ? 1 : 2; }

typedef unsigned Bits __attribute__((vector_size(lanes * 4)));
typedef unsigned short Shorts __attribute__((vector_size(lanes * 2), aligned(2)));
typedef signed char Bytes __attribute__((vector_size(lanes), aligned(1)));

// GCC would widen each half of a vector by itself, so the instructions are spelt out.
template <Element element>
CE_INLINE Vec load_widened(const char* from) {
  if constexpr (element == float32) return load((const float*)from);
  Ints wide;
#ifdef __AVX2__
  if constexpr (element == bfloat16) asm("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*(const Shorts*)from));
  if constexpr (element == float16) asm("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*(const Shorts*)from));
  if constexpr (element == int8) asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*(const Bytes*)from));
#else
  if constexpr (element == bfloat16) asm("uxtl %0.4s, %1.4h" : "=w"(wide) : "w"(*(const Shorts*)from));
  if constexpr (element == float16) asm("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(*(const Shorts*)from));
  if constexpr (element == int8) {
    float four;
    __builtin_memcpy(&four, from, sizeof four);
    asm("sxtl %0.8h, %1.8b\n\tsxtl %0.4s, %0.4h" : "=w"(wide) : "w"(four));
  }
#endif
  if constexpr (element == int8) return __builtin_convertvector(wide, Vec);
  return element == bfloat16 ? (Vec)((Bits)wide << 16) : (Vec)wide;
}

// `count` elements, at most a vector, that lie `step` bytes apart. The other lanes are zero.
template <Element element>
CE_OUT_OF_LINE Vec gather_widened(const char* from, long count, long step = bytes_of<element>) {
  constexpr long bytes = bytes_of<element>;
  alignas(64) char together[lanes * bytes] = {};
  for (long lane = 0; lane < count; ++lane) __builtin_memcpy(together + lane * bytes, from + lane * step, bytes);
  return load_widened<element>(together);
}

template <Element element>
CE_OUT_OF_LINE void widen_rows(float* to, long to_stride, const char* from, long row_stride, long column_stride,
                               long rows, long columns) {
  constexpr long bytes = bytes_of<element>;
  const long whole = column_stride == 1 ? columns / lanes * lanes : 0, step = column_stride * bytes;
  for (; rows > 0; --rows, to += to_stride, from += row_stride * bytes) {
    for (long i = 0; i < whole; i += lanes) store(to + i, load_widened<element>(from + i * bytes));
    for (long i = whole; i < columns; i += lanes)
      store(to + i, gather_widened<element>(from + i * step, min(lanes, columns - i), step));
  }
}

CE_INLINE Shorts rounded(Vec x, Element half) {
  Shorts narrow;
  if (half == bfloat16) {
    const Bits bits = (Bits)x, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const Bits wide = x == x ? nearest : Bits{} + 0x7fc0;
#if defined(__AVX2__) && !defined(__AVX512F__)
    Shorts high;
    asm("vextracti128 $1, %2, %1\n\tvpackusdw %1, %x2, %0" : "=x"(narrow), "=&x"(high) : "x"(wide));
    return narrow;
#else
    return __builtin_convertvector(wide, Shorts);
#endif
  }
#ifdef __AVX2__
  asm("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
#else
  asm("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(x));
#endif
  return narrow;
}

// A matrix of any element type. Strides count elements.
struct TypedMatrix {
  char* data;
  long row_stride, column_stride;
  Element element;

  CE_INLINE TypedMatrix from(long row, long column) const {
    return {data + (row * row_stride + column * column_stride) * bytes_in(element), row_stride, column_stride, element};
  }
  CE_INLINE TypedMatrix transposed() const { return {data, column_stride, row_stride, element}; }

  // Copies rows to floats, `to_stride` apart. Each is filled up to a whole vector with zeros.
  __attribute__((noinline)) void widen(float* to, long to_stride, long rows, long columns) const {
    const auto run = element == bfloat16  ? widen_rows<bfloat16>
                     : element == float16 ? widen_rows<float16>
                     : element == int8    ? widen_rows<int8>
                                          : widen_rows<float32>;
    run(to, to_stride, data, row_stride, column_stride, rows, columns);
  }

  // The other way, for contiguous rows of floats of some width. The rows of `values` are whole vectors.
  __attribute__((noinline)) void set(const float* values, long stride, long rows, long columns) const {
    const Element kind = element;
    const long whole = columns / lanes * lanes, step = row_stride * bytes_in(kind);
    for (char* to = data; rows > 0; --rows, to += step, values += stride) {
      if (kind == float32) {
        for (long i = 0; i < whole; i += lanes) store((float*)to + i, load(values + i));
        if (whole < columns) FirstLanes(columns - whole).store((float*)to + whole, load(values + whole));
        continue;
      }
      for (long i = 0; i < whole; i += lanes) *(Shorts*)(to + 2 * i) = rounded(load(values + i), kind);
      if (whole == columns) continue;
      const Shorts rest = rounded(load(values + whole), kind);
      for (long i = whole; i < columns; ++i) ((unsigned short*)to)[i] = rest[i - whole];
    }
  }

  // A Lookahead counts in floats. That its strides are rounded only moves what is fetched.
  __attribute__((noinline)) Lookahead lookahead(long rows, long columns, long steps) const {
    if (column_stride != 1) return row_stride == 1 ? transposed().lookahead(columns, rows, steps) : Lookahead{};
    const long bytes = bytes_in(element);
    Lookahead lookahead({(const float*)data, row_stride * bytes / 4, 1}, rows, ceil_div(columns * bytes, 4));
    return lookahead.spread_over(steps), lookahead;
  }
};

}  // namespace ce
