// Tiles: rows that are adjacent in memory, held by columns so that each row has a lane.
//
// Columns move a group at a time, as many as fill 128 bits. Loads and stores put each row's group in its part of a
// register, which leaves two quick shuffles for each column, and none across those parts.
namespace ce {

// In each group of G lanes, the low or the high halves of a and b, interleaved.
template <int G, int High> struct Zipped {
  static constexpr int at(int k, int n) { return k / G * G + High * G / 2 + k % G / 2 + k % 2 * n; }
};

// Transposes the G by G squares that lie side by side in these vectors.
template <int G, class V> CE_HELPER void transpose_groups(V (&v)[G]) {
  typedef Zipped<G, 0> Low;
  typedef Zipped<G, 1> High;
  if constexpr (G == 2) {
    const V low = shuffled<Low>(v[0], v[1]);
    v[1] = shuffled<High>(v[0], v[1]), v[0] = low;
  } else {
    const V a = shuffled<Low>(v[0], v[2]), b = shuffled<High>(v[0], v[2]);
    const V c = shuffled<Low>(v[1], v[3]), d = shuffled<High>(v[1], v[3]);
    v[0] = shuffled<Low>(a, c), v[1] = shuffled<High>(a, c), v[2] = shuffled<Low>(b, d), v[3] = shuffled<High>(b, d);
  }
}

template <class To> CE_HELPER To bytes_at(const void* p) {
  To to;
  __builtin_memcpy(&to, p, sizeof to);
  return to;
}

template <int Bytes> struct Word { typedef u64 type; };
template <> struct Word<4> { typedef u32 type; };

// A vector of the groups at address(0), address(1), ... Only x86 has registers that hold more than one.
template <class P, int G, class Address> CE_HELPER P load_groups(Address address) {
  constexpr int count = width<P> / G, bytes = sizeof(P) / count;
  if constexpr (count == 1) {
    return bytes_at<P>(address(0));
  } else if constexpr (bytes < 16) {
    typedef typename Word<bytes>::type W;
    const auto group = [&](int k) CE_INLINE { return bytes_at<W>(address(k)); };
    if constexpr (count == 2) return (P)Vector<W, 2>{group(0), group(1)};
    else return (P)Vector<W, 4>{group(0), group(1), group(2), group(3)};
  } else {
    P all;
#ifdef __AVX__
#define CE_GROUP(k) "m"(*(const char(*)[16])address(k))
    if constexpr (count == 2) {
      asm("vbroadcastf128 %1, %0" : "=x"(all) : CE_GROUP(0));
      asm("vinsertf128 $1, %1, %0, %0" : "+x"(all) : CE_GROUP(1));
    } else {
      asm("vbroadcastf32x4 %1, %0" : "=v"(all) : CE_GROUP(0));
      asm("vinsertf32x4 $1, %1, %0, %0" : "+v"(all) : CE_GROUP(1));
      asm("vinsertf32x4 $2, %1, %0, %0" : "+v"(all) : CE_GROUP(2));
      asm("vinsertf32x4 $3, %1, %0, %0" : "+v"(all) : CE_GROUP(3));
    }
#endif
    return all;
  }
}

template <int G, class P> CE_HELPER Vector<Lane<P>, G> group_of(P packed, int k) {
  if constexpr (width<P> == G) {
    return packed;
  } else {
    constexpr int half = width<P> / G / 2;
    const auto halves = bitcast<Halves<P>>(packed);
    return group_of<G>(k < half ? halves.low : halves.high, k % half);
  }
}

// Up to L columns of a vector of rows, which are `stride` apart. Only the first `rows` rows and `length` columns exist.
template <class V, int L> struct Tile {
  static constexpr int N = width<V>, G = sizeof(V) < 16 ? N : 16 / sizeof(Lane<V>);
  V columns[(L + G - 1) / G * G];
  CE_INLINE V& operator[](i64 column) { return columns[column]; }

  // The last group may reach past the end of a row. That can fault only behind the row at the highest address.
  template <class T> CE_INLINE void read(const T* p, i64 stride, int rows, int length) {
    const T* const last = p + max((rows - 1) * stride, 0) + length - 1;
    if (__builtin_expect(!rows || (length % G && !within_a_page(last, G * sizeof(T))), 0))
      return read_slowly(p, stride, rows, length);
    for (int column = 0; column < length; column += G) {
      V square[G];
#pragma GCC unroll 4
      for (int row = 0; row < G; ++row) {
        const auto address = [&](int k) CE_INLINE { return p + min(row + k * G, rows - 1) * stride + column; };
        square[row] = unpack<V, T>(load_groups<Packed<T, V>, G>(address));
      }
      transpose_groups(square);
#pragma GCC unroll 4
      for (int k = 0; k < G; ++k) columns[column + k] = square[k];
    }
  }

  template <class T> __attribute__((noinline)) void read_slowly(const T* p, i64 stride, int rows, int length) {
    for (int column = 0; column < length; ++column)
      columns[column] = unpack<V, T>(by_lane<Packed<T, V>>(
          rows, [&](int row) { return ((const typename Stored<T>::lane*)p)[row * stride + column]; }));
  }

  // The last group is moved back to end where the rows do, if they are long enough.
  template <class T> CE_INLINE void write(T* p, i64 stride, int rows, int length) {
    for (int next = 0; next < length; next += G) {
      const int column = max(min(next, length - G), 0);
      V square[G];
#pragma GCC unroll 4
      for (int k = 0; k < G; ++k) square[k] = columns[column + k];
      transpose_groups(square);
#pragma GCC unroll 16
      for (int row = 0; row < N; ++row) {
        if (row >= rows) break;
        const auto group = group_of<G>(pack<T>(square[row % G]), row / G);
        const auto start = (typename Stored<T>::lane*)p + row * stride + column;
        const bool is_overwritten = stride == length && (rows - row) * length >= G;  // what it spills, by later rows
        if (length >= G || is_overwritten) __builtin_memcpy(start, &group, sizeof group);
        else store_some(start, group, length);
      }
    }
  }
};

}  // namespace ce
