// Memory that does not run along the vector axis: strides, and nearby gathers.
namespace ce {

// Lane k is element number Pick::at(k) of a and b laid end to end.
template <class Pick, class V, int... L> CE_HELPER V shuffled(V a, V b) {
  if constexpr (sizeof...(L) < width<V>) return shuffled<Pick, V, L..., sizeof...(L)>(a, b);
#ifdef __clang__
  else return __builtin_shufflevector(a, b, Pick::at(L, width<V>)...);
#else
  else return __builtin_shuffle(a, b, decltype(a < b){Pick::at(L, width<V>)...});
#endif
}
struct LowHalves { static constexpr int at(int k, int n) { return k / 2 + k % 2 * n; } };
struct HighHalves { static constexpr int at(int k, int n) { return n / 2 + k / 2 + k % 2 * n; } };
struct Backwards { static constexpr int at(int k, int n) { return n - 1 - k; } };

// p[offsets[lane]]. The lanes past the first `lanes` repeat the first.
template <class V, int... L, class T> CE_HELPER V load_at(const T* p, Mask<V> offsets, int lanes = width<V>) {
  if constexpr (sizeof...(L) < width<V>) return load_at<V, L..., sizeof...(L)>(p, offsets, lanes);
  else return unpack<V, T>(Packed<T, V>{((const typename Stored<T>::lane*)p)[L < lanes ? offsets[L] : offsets[0]]...});
}

// One lane at a time. A lane that is off reads a zero of its own, so that the loop has no branch.
template <class V, class T> __attribute__((noinline)) V load_each(const T* p, Mask<V> offsets, Mask<V> mask) {
  typedef typename Stored<T>::lane Element;
  static constexpr Element zero = 0;
  if (!any(~mask)) return load_at<V>(p, offsets);
  Packed<T, V> packed;
#pragma GCC unroll 16
  for (int lane = 0; lane < width<V>; ++lane) packed[lane] = *(mask[lane] ? (const Element*)p + offsets[lane] : &zero);
  return unpack<V, T>(packed);
}

// p[0], p[stride], p[2 * stride], ... The lanes past the first `lanes` repeat the last of those.
template <class V, int... L, class T> CE_HELPER V load_apart(const T* p, i64 stride, int lanes = width<V>) {
  if constexpr (sizeof...(L) < width<V>) return load_apart<V, L..., sizeof...(L)>(p, stride, lanes);
  else return unpack<V, T>(Packed<T, V>{((const typename Stored<T>::lane*)p)[min(L, lanes - 1) * stride]...});
}

template <class T, class V> CE_HELPER void store_apart(T* p, i64 stride, V x, int lanes = width<V>) {
  const auto packed = pack<T>(x);
#pragma GCC unroll 16
  for (int lane = 0; lane < width<V>; ++lane)
    if (lane < lanes) ((typename Stored<T>::lane*)p)[lane * stride] = packed[lane];
}

// For a stride of S: the lanes that the memory vector number C supplies, and the lane that each of its elements is for.
template <int S, int C> struct FromChunk { static constexpr int at(int k, int n) { return k * S / n == C ? n + k * S % n : k; } };
template <int S, int C> struct ToChunk { static constexpr int at(int k, int n) { return (C * n + k) % S ? n : (C * n + k) / S; } };

// p[0], p[S], p[2 * S], ... in the lanes of `mask`. Nothing between or beyond them is touched.
template <class V, int S, int C = 0, class T> CE_HELPER V load_strided(const T* p, Mask<V> mask, V found = V{}) {
#ifdef __AVX2__
  if constexpr (C * width<V> > (width<V> - 1) * S) return found;
  else {
    const V chunk = load_where<V>(p + C * width<V>, shuffled<ToChunk<S, C>>(mask, Mask<V>{}));
    return load_strided<V, S, C + 1>(p, mask, shuffled<FromChunk<S, C>>(found, chunk));
  }
#else
  return load_each<V>(p, iota<Mask<V>>() * S, mask);
#endif
}

// The same for the first `lanes`. A whole vector needs no masks: its last chunk is moved back to end where it does.
template <int S, int First> struct FromStart {
  static constexpr int at(int k, int n) { return k * S >= First && k * S < First + n ? n + k * S - First : k; }
};
struct EvensThenOdds { static constexpr int at(int k, int n) { return k / 4 * 4 + k % 2 * 2 + (k & 2 ? n + 1 : 0); } };
struct MiddlePairsSwapped { static constexpr int at(int k, int) { return k / 2 == 1 ? k + 2 : k / 2 == 2 ? k - 2 : k; } };

template <class V, int S, int C = 0, class T> CE_HELPER V load_strided(const T* p, int lanes = width<V>, V found = V{}) {
  constexpr int N = width<V>, last = (N - 1) * S + 1 - N, first = C * N < last ? C * N : last;
  if (lanes != N) return load_strided<V, S>(p, iota<Mask<V>>() < lanes);
  if constexpr (S == 2 && sizeof(V) == 32 && N == 8) {  // two instructions, where the general way takes three
    found = shuffled<EvensThenOdds>(load<V>(p), load<V>(p + last));
    asm("" : "+x"(found));
    return shuffled<MiddlePairsSwapped>(found, found);
  } else {
    found = shuffled<FromStart<S, first>>(found, load<V>(p + first));
    if constexpr (first == last) return found;
    else return load_strided<V, S, C + 1>(p, N, found);
  }
}

// p[offsets[lane]]. Resampling asks for elements that lie just after the first: two loads and a permute do.
template <class V, class T> CE_HELPER V gather(const T* p, Mask<V> offsets, Mask<V> mask) {
#if defined(__AVX2__) && !defined(__clang__)
  constexpr int N = width<V>;
  const T* const first = p + offsets[0];
  const Mask<V> within = (offsets - offsets[0]) & mask;
  if (mask[0] && !any((within & -2 * N) != 0) && within_a_page(first, 2 * N * sizeof(T))) {
    const V low = load<V>(first), high = load<V>(first + N);
    return select(mask, __builtin_shuffle(low, high, convert<decltype(low < high)>(within)), V{});
  }
#endif
  return load_each<V>(p, offsets, mask);
}

template <class T, class V> CE_HELPER void store_alternate(T* p, V x, Mask<V> mask) {
  store_where(p, shuffled<LowHalves>(x, x), shuffled<LowHalves>(mask, Mask<V>{}));
  store_where(p + width<V>, shuffled<HighHalves>(x, x), shuffled<HighHalves>(mask, Mask<V>{}));
}

template <class T, class V> CE_HELPER void store_alternately(T* p, V even, V odd, int lanes = width<V>) {
  store(p, shuffled<LowHalves>(even, odd), min(2 * lanes, width<V>));
  store(p + width<V>, shuffled<HighHalves>(even, odd), max(2 * lanes - width<V>, 0));
}

// p[0], p[-1], p[-2], ... in the lanes of `mask`.
template <class V, class T> CE_HELPER V load_backwards(const T* p, Mask<V> mask) {
  const V forwards = load_where<V>(p - (width<V> - 1), shuffled<Backwards>(mask, mask));
  return shuffled<Backwards>(forwards, forwards);
}

}  // namespace ce
