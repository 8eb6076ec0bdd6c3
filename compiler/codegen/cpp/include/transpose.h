// A square of elements that is read along one axis and used along the other.
namespace ce {

// The lanes of a and b by turns, from lane `From` of each.
template <int From, class V, int... L> CE_HELPER V interleave_lanes(V a, V b) {
  if constexpr (sizeof...(L) < width<V>) return interleave_lanes<From, V, L..., sizeof...(L)>(a, b);
#ifdef __clang__
  else return __builtin_shufflevector(a, b, (From + L / 2 + L % 2 * width<V>)...);
#else
  else return __builtin_shuffle(a, b, decltype(a < b){(From + L / 2 + L % 2 * width<V>)...});
#endif
}

template <class V> struct Tile {
  static constexpr int N = width<V>;
  V columns[N];

  // Reads `rows` rows that are `stride` apart, with `length` adjacent elements in each.
  template <class T> __attribute__((noinline)) Tile(const T* p, i64 stride, int rows, int length) {
    V now[N], next[N];
    if (rows == N && length == N) {
#pragma GCC unroll 16
      for (int row = 0; row < N; ++row) now[row] = load<V>(p + row * stride);
    } else {
      for (int row = 0; row < N; ++row) columns[row] = row < rows ? load<V>(p + row * stride, length) : V{};
#pragma GCC unroll 16
      for (int row = 0; row < N; ++row) now[row] = columns[row];
    }
#pragma GCC unroll 4
    for (int round = 1; round < N; round *= 2) {  // log2(N) perfect shuffles are a transpose
#pragma GCC unroll 8
      for (int row = 0; row < N / 2; ++row) {
        next[2 * row] = interleave_lanes<0>(now[row], now[row + N / 2]);
        next[2 * row + 1] = interleave_lanes<N / 2>(now[row], now[row + N / 2]);
      }
#pragma GCC unroll 16
      for (int row = 0; row < N; ++row) now[row] = next[row];
    }
#pragma GCC unroll 16
    for (int row = 0; row < N; ++row) columns[row] = now[row];
  }
  CE_INLINE V operator[](i64 column) const { return columns[column]; }
};

}  // namespace ce
