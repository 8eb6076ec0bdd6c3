// Vectors, and moving them to and from memory. No system header is included: they would triple the build time.
//
// A register holds float, double, i32 or i64 lanes. Half precision widens to float; narrow integers widen to i32;
// a bool is an i32 lane of 0 or -1. Most functions here take a scalar as well as a vector.
typedef int i32;
typedef long long i64;
typedef unsigned int u32;
typedef unsigned long long u64;
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };

#define CE_INLINE __attribute__((always_inline))
#define CE_HELPER CE_INLINE inline
#define CE_UNROLLED _Pragma("GCC unroll 4")
#define CE_VECTORS(N)                                           \
  typedef float f32x##N __attribute__((vector_size(4 * N)));    \
  typedef double f64x##N __attribute__((vector_size(8 * N)));   \
  typedef i32 i32x##N __attribute__((vector_size(4 * N)));      \
  typedef i64 i64x##N __attribute__((vector_size(8 * N)));
CE_VECTORS(2) CE_VECTORS(4) CE_VECTORS(8) CE_VECTORS(16)

#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define CE_MASK_REGISTERS 1
#elif defined(__AVX2__)
#define CE_MASK_VECTORS 1
#endif

namespace ce {

template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(sizeof(T) * N))); };
template <class T, int N> using Vector = typename VectorOf<T, N>::type;
template <class T> T plain(T);
template <class V> using Lane = decltype(plain(V{}[0]));
template <class V> constexpr int width = sizeof(V) / sizeof(Lane<V>);
template <class V> using Mask = Vector<i32, width<V>>;
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// The same bytes as another type, cut short or padded with zeros.
template <class To, class From> CE_HELPER To bitcast(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
template <class To, class From> CE_HELPER To convert(From from) { return __builtin_convertvector(from, To); }
template <class V> CE_HELPER V splat(Lane<V> x) { return x - V{}; }  // minus, so that -0.0 stays -0.0
template <class V> CE_HELPER V iota() {
  static constexpr Lane<V> counting[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  V v;
  __builtin_memcpy(&v, counting, sizeof v);
  return v;
}

CE_HELPER i64 min(i64 a, i64 b) { return a < b ? a : b; }
CE_HELPER i64 max(i64 a, i64 b) { return a > b ? a : b; }
CE_HELPER i64 clamp(i64 index, i64 extent) { return max(min(index, extent - 1), 0); }
CE_HELPER i64 floor_div(i64 a, i64 b) { return a / b - (a % b < 0); }
CE_HELPER i64 floor_mod(i64 a, i64 b) { return a % b + (a % b < 0 ? b : 0); }

// Calls body(i) for each whole vector of [first, last), and gives the place where they end.
template <int N, bool Unrolled, class Body> CE_HELPER i64 for_each_vector(i64 first, i64 last, Body body) {
  i64 i = first;
  if constexpr (Unrolled) {
    CE_UNROLLED for (; i + N <= last; i += N) body(i);
  } else {
    for (; i + N <= last; i += N) body(i);
  }
  return i;
}

// Calls body(i, lanes) for each vector of [first, last). All but the last call have a constant, full `lanes`.
template <int N, bool Unrolled = false, class Body> CE_HELPER void for_lanes(i64 first, i64 last, Body body) {
  const i64 i = for_each_vector<N, Unrolled>(first, last, [&](i64 i) CE_INLINE { body(i, N); });
  if (i < last) {
    const int lanes = last - i;
    if (lanes >= N) __builtin_unreachable();
    body(i, lanes);
  }
}

// The same, for a body that may be repeated. The last vector is moved back to end at `last`, so it needs no mask.
template <int N, bool Unrolled = false, class Body> CE_HELPER void for_whole_vectors(i64 first, i64 last, Body body) {
  if (for_each_vector<N, Unrolled>(first, last, body) < last) body(last - N);
}

// The places at which a whole vector lies within [low, high), if that `exists`.
template <int N> struct Stretch {
  i64 low, places;
  CE_INLINE Stretch(bool exists, i64 low, i64 high) : low(low), places(exists ? max(0, high - low - N + 1) : 0) {}
  CE_INLINE bool has(i64 i) const { return (u64)(i - low) < (u64)places; }
};

// A vector made one lane at a time, for gathers and for indices that divide.
template <class V, class Element> CE_HELPER V by_lane(int lanes, Element element) {
  Lane<V> each[width<V>] = {};
  for (int lane = 0; lane < lanes; ++lane) each[lane] = element(lane);
  V v;
  __builtin_memcpy(&v, each, sizeof v);
  return v;
}

template <class M> CE_HELPER M first_lanes(int lanes) { return lanes == width<M> ? ~M{} : iota<M>() < lanes; }

// The lanes where start + lane * step is not negative. Far from zero, only the sign of `start` matters.
template <class M> CE_HELPER M holds(i64 start, i32 step) {
  return iota<M>() * step >= (i32)-max(min(start, 1 << 30), -(1 << 30));
}

template <class V> CE_HELPER V select(Mask<V> mask, V a, V b) {
  if constexpr (sizeof(Lane<V>) == 4) return mask < 0 ? a : b;
  else return convert<Vector<i64, width<V>>>(mask) < 0 ? a : b;
}

// `b` wins if either is NaN, or if they are equal. GCC finds the one instruction for that only between variables.
#ifdef __AVX__
#define CE_PICK(name, instruction, beats)                                                            \
  template <class V> CE_HELPER V name(V a, V b) {                                                    \
    if constexpr (!same<Lane<V>, float> || sizeof(V) < 16) return a beats b ? a : b;                 \
    else return ({ asm(instruction " %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); a; });                 \
  }
#else
#define CE_PICK(name, instruction, beats) template <class V> CE_HELPER V name(V a, V b) { return a beats b ? a : b; }
#endif
CE_PICK(if_larger, "vmaxps", >)
CE_PICK(if_smaller, "vminps", <)

// NaN wins, whichever side it is on.
template <class V> CE_HELPER V maximum(V a, V b) { return b != b ? b : (b > a ? b : a); }
template <class V> CE_HELPER V minimum(V a, V b) { return b != b ? b : (b < a ? b : a); }

template <class V> CE_HELPER V clamp_lanes(V index, i64 extent) {
  return maximum(minimum(index, splat<V>(min(extent - 1, 0x7fffffff))), V{});
}

// Division never traps: the program checks for zero divisors itself, and the lowest integer over -1 wraps.
template <class V> CE_HELPER V safe_divisor(V b) { return (b == 0) | (b == -1) ? V{} + 1 : b; }
template <class V> CE_HELPER V truncdiv(V a, V b) { return b == -1 ? -a : a / safe_divisor(b); }
template <class V> CE_HELPER V rem(V a, V b) { return a % safe_divisor(b); }

// ---- Half precision, held in floats ----

// The nearest bfloat16 in the high half, which is all that a store takes. A NaN must have no bits in its low half, as
// is so for the result of arithmetic on bfloat16 values.
template <class V> CE_HELPER V nearest_bf16(V x) {
  const auto bits = (Vector<u32, width<V>>)x;
  return (V)(bits + 0x7fff + (bits >> 16 & 1));
}
template <class V> CE_HELPER V with_clean_nan(V x) { return x == x ? x : splat<V>(__builtin_nanf("")); }
template <class V> CE_HELPER V round_clean_bf16(V x) { return (V)((Mask<V>)nearest_bf16(x) & -65536); }
template <class V> CE_HELPER V round_bf16(V x) { return round_clean_bf16(with_clean_nan(x)); }

template <class V> CE_HELPER V from_f16_bits(Mask<V> half) {
  const Mask<V> magnitude = (half & 0x7fff) << 13;
  const Mask<V> finite = (Mask<V>)((V)magnitude * 0x1p112f);
  return (V)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

template <class V> CE_HELPER Mask<V> to_f16_bits(V x) {
  const Mask<V> bits = (Mask<V>)x, magnitude = bits & 0x7fffffff;
  const Mask<V> normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Mask<V> subnormal = (Mask<V>)((V)magnitude + 0.5f) - 0x3f000000;  // the sum rounds to a multiple of 2^-24
  const Mask<V> huge = magnitude > 0x7f800000 ? Mask<V>{} + 0x7e00 : Mask<V>{} + 0x7c00;
  return (magnitude >= 0x47800000 ? huge : magnitude < 0x38800000 ? subnormal : normal) | (bits >> 16 & 0x8000);
}

// ---- Between a register and the narrower lanes of memory ----

template <class T> struct Stored { typedef T lane; };
template <> struct Stored<bool> { typedef unsigned char lane; };
template <> struct Stored<bf16> { typedef unsigned short lane; };
template <> struct Stored<f16> { typedef unsigned short lane; };
template <class T, class V> using Packed = Vector<typename Stored<T>::lane, width<V>>;
template <class P> using Register = Vector<char, (sizeof(P) < 16 ? 16 : sizeof(P))>;

// By way of an integer. Padded in memory, it would be loaded from two stores at once, which stalls for a dozen cycles.
template <class P> CE_HELPER Register<P> in_register(P packed) {
  if constexpr (sizeof(P) < 16) return (Register<P>)Vector<u64, 2>{bitcast<u64>(packed), 0};
  else return (Register<P>)packed;
}

template <class M, class P> CE_HELPER M widen(P packed) {
#ifdef __AVX2__
  if constexpr (sizeof(M) >= 16) {
    M wide;
    const auto source = in_register(packed);
    if constexpr (same<Lane<P>, unsigned char>) asm("vpmovzxbd %1, %0" : "=v"(wide) : "v"(source));
    if constexpr (same<Lane<P>, signed char>) asm("vpmovsxbd %1, %0" : "=v"(wide) : "v"(source));
    if constexpr (same<Lane<P>, unsigned short>) asm("vpmovzxwd %1, %0" : "=v"(wide) : "v"(source));
    if constexpr (same<Lane<P>, short>) asm("vpmovsxwd %1, %0" : "=v"(wide) : "v"(source));
    return wide;
  }
#endif
  if constexpr (sizeof(Lane<P>) == 1) return convert<M>(convert<Vector<short, width<M>>>(packed));
  else return convert<M>(packed);
}

// The bits of each lane from number `Low` on.
template <class P, int Low = 0, class M> CE_HELPER P narrow(M wide) {
#ifdef CE_MASK_REGISTERS
  if constexpr (sizeof(M) >= 16) {
    wide >>= Low;
    Register<P> packed;
    if constexpr (sizeof(Lane<P>) == 1) asm("vpmovdb %1, %0" : "=v"(packed) : "v"(wide));
    else asm("vpmovdw %1, %0" : "=v"(packed) : "v"(wide));
    return bitcast<P>(packed);
  }
#elif defined(CE_MASK_VECTORS)
  if constexpr (sizeof(M) == 32) {  // within each half of the register, and then across the two
    constexpr bool bytes = sizeof(Lane<P>) == 1;
    constexpr i32 skipped = 0x01010101 * (Low / 8), a = (bytes ? 0x0c080400 : 0x05040100) + skipped, b = a + 0x08080808;
    asm("vpshufb %2, %1, %0" : "=x"(wide) : "x"(wide), "x"(M{a, b, 0, 0, a, b, 0, 0}));
    if constexpr (bytes) asm("vpermd %1, %2, %0" : "=x"(wide) : "x"(wide), "x"(M{0, 4}));
    else asm("vpermq $8, %1, %0" : "=x"(wide) : "x"(wide));
    return bitcast<P>(wide);
  }
#endif
  return convert<P>(convert<Vector<short, width<M>>>(wide >> Low));
}

template <class V, class T> CE_HELPER V unpack(Packed<T, V> packed) {
  if constexpr (sizeof(T) == sizeof(Lane<V>)) return packed;
  else if constexpr (same<T, bool>) return widen<V>(packed) != 0;
  else if constexpr (same<T, bf16>) return (V)(widen<Mask<V>>(packed) << 16);
  else if constexpr (!same<T, f16>) return widen<V>(packed);
#ifdef __F16C__
  else if constexpr (sizeof(V) >= 16) {
    V x;
    asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(in_register(packed)));
    return x;
  }
#endif
  else return from_f16_bits<V>(widen<Mask<V>>(packed));
}

template <class T, class V> CE_HELPER Packed<T, V> pack(V x) {
  typedef Packed<T, V> P;
  if constexpr (sizeof(T) == sizeof(Lane<V>)) return x;
  else if constexpr (same<T, bool>) return narrow<P>(-x);
  else if constexpr (same<T, bf16>) return narrow<P, 16>((Mask<V>)x);  // already rounded
  else if constexpr (!same<T, f16>) return narrow<P>(x);
#ifdef __F16C__
  else if constexpr (sizeof(V) >= 16) {
    Register<P> packed;
    asm("vcvtps2ph $0, %1, %0" : "=v"(packed) : "v"(x));
    return bitcast<P>(packed);
  }
#endif
  else return narrow<P>(to_f16_bits(x));
}

template <class V> CE_HELPER V round_f16(V x) { return unpack<V, f16>(pack<f16>(x)); }

// One element. `get` and `put` are for half precision, and for code that serves every type.
template <class T> CE_HELPER T get(const T* p) { return *p; }
CE_HELPER float get(const bf16* p) { return bitcast<float>((u32)p->bits << 16); }
CE_HELPER float get(const f16* p) { return unpack<f32x4, f16>(bitcast<Packed<f16, f32x4>>((u64)p->bits))[0]; }
template <class T, class X> CE_HELPER void put(T* p, X x) { *p = x; }
CE_HELPER void put(bf16* p, float x) { p->bits = bitcast<u32>(x) >> 16; }
CE_HELPER void put(f16* p, float x) { p->bits = pack<f16>(f32x4{x})[0]; }

// ---- Loads and stores. Lanes that are masked off, or past `lanes`, cannot fault, and load as zero ----

#ifdef CE_MASK_REGISTERS
template <class M> CE_HELPER unsigned short mask_bits(M mask) {
  unsigned short bits;
  asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(in_register(mask)));
  return bits;
}

template <class P> CE_HELPER P load_bits(const void* p, unsigned short bits) {
  Register<P> v;
  const auto& memory = *(const char(*)[sizeof(Register<P>)])p;
#define CE_LOAD(op) asm(op " %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(memory), "Yk"(bits))
  if constexpr (sizeof(Lane<P>) == 1) CE_LOAD("vmovdqu8");
  if constexpr (sizeof(Lane<P>) == 2) CE_LOAD("vmovdqu16");
  if constexpr (sizeof(Lane<P>) == 4) CE_LOAD("vmovdqu32");
  if constexpr (sizeof(Lane<P>) == 8) CE_LOAD("vmovdqu64");
  return bitcast<P>(v);
}

template <class P> CE_HELPER void store_bits(void* p, P packed, unsigned short bits) {
  auto& memory = *(char(*)[sizeof(Register<P>)])p;
#define CE_STORE(op) asm(op " %1, %0%{%2%}" : "+m"(memory) : "v"(in_register(packed)), "Yk"(bits))
  if constexpr (sizeof(Lane<P>) == 1) CE_STORE("vmovdqu8");
  if constexpr (sizeof(Lane<P>) == 2) CE_STORE("vmovdqu16");
  if constexpr (sizeof(Lane<P>) == 4) CE_STORE("vmovdqu32");
  if constexpr (sizeof(Lane<P>) == 8) CE_STORE("vmovdqu64");
}
#endif

template <class M> CE_HELPER bool any(M mask) {
#ifdef CE_MASK_REGISTERS
  return mask_bits(mask);
#else
#ifdef CE_MASK_VECTORS
  if constexpr (sizeof(M) == 32) return __builtin_ia32_movmskps256((f32x8)mask);
  if constexpr (sizeof(M) == 16) return __builtin_ia32_movmskps((f32x4)mask);
#endif
  const auto pairs = (Vector<u64, width<M> / 2>)mask;
  u64 found = 0;
  for (int i = 0; i < width<M> / 2; ++i) found |= pairs[i];
  return found;
#endif
}

#ifdef CE_MASK_VECTORS
// AVX2 has masked moves for lanes of 4 and 8 bytes.
template <class P> constexpr bool has_masked_moves = sizeof(Lane<P>) >= 4 && sizeof(P) >= 16;
template <class P> CE_HELPER auto as_wide_as(Mask<P> mask) { return convert<decltype(P{} < P{})>(mask); }
#endif

// If so, and one of these bytes may be read, then reading them all cannot fault.
CE_HELPER bool within_a_page(const void* p, u64 bytes) { return (u64)p % 4096 <= 4096 - bytes; }

template <class P, class E> __attribute__((noinline)) P load_lanes(const E* p, Mask<P> mask) {
  return by_lane<P>(width<P>, [&](int lane) { return mask[lane] ? p[lane] : 0; });
}

template <class V, class T> CE_HELPER V load_where(const T* p, Mask<V> mask) {
  typedef Packed<T, V> P;
  P packed;
#ifdef CE_MASK_REGISTERS
  return unpack<V, T>(load_bits<P>(p, mask_bits(mask)));
#elif defined(CE_MASK_VECTORS)
  if constexpr (has_masked_moves<P>) {
    asm("vmaskmovps %1, %2, %0" : "=x"(packed) : "m"(*(const char(*)[sizeof(P)])p), "x"(as_wide_as<P>(mask)));
    return unpack<V, T>(packed);
  }
#endif
  if (!any(mask)) return V{};
  if (__builtin_expect(within_a_page(p, sizeof(P)), 1)) __builtin_memcpy(&packed, p, sizeof packed);
  else packed = load_lanes<P>((const Lane<P>*)p, mask);
  return select(mask, unpack<V, T>(packed), V{});
}

template <class V, class T> CE_HELPER V load(const T* p, int lanes = width<V>) {
  Packed<T, V> packed;
#ifdef CE_MASK_VECTORS
  if constexpr (same<T, bf16> && sizeof(V) == 32)
    if (lanes == width<V>) {  // one shuffle within the halves of the register, in place of one across them and a shift
      V x;
      asm("vbroadcasti128 %1, %0" : "=x"(x) : "m"(*(const char(*)[16])p));
      asm("vpshufb %2, %1, %0" : "=x"(x) : "x"(x), "x"(iota<Mask<V>>() * 0x02020000 + 0x01008080));
      return x;
    }
#endif
  if (lanes == width<V>) __builtin_memcpy(&packed, p, sizeof packed);
#ifdef CE_MASK_REGISTERS
  else packed = load_bits<Packed<T, V>>(p, (1u << lanes) - 1);
#else
  else return load_where<V>(p, iota<Mask<V>>() < lanes);
#endif
  return unpack<V, T>(packed);
}

template <class V> struct Halves { Vector<Lane<V>, width<V> / 2> low, high; };

// Fewer than all lanes, as a half, a quarter and so on. AVX2's masked store takes dozens of cycles on AMD before Zen 4.
template <class P> CE_HELPER void store_some(Lane<P>* p, P packed, int lanes) {
  constexpr int half = width<P> / 2;
  if constexpr (half == 1) {
    if (lanes & 1) *p = packed[0];
  } else {
    auto [rest, high] = bitcast<Halves<P>>(packed);
    if (lanes & half) __builtin_memcpy(p, &rest, sizeof rest), p += half, rest = high;
    store_some(p, rest, lanes);
  }
}

template <class T, class V> CE_HELPER void store(T* p, V x, int lanes = width<V>) {
  const auto packed = pack<T>(x);
  if (lanes == width<V>) __builtin_memcpy(p, &packed, sizeof packed);
#ifdef CE_MASK_REGISTERS
  else if constexpr (sizeof(V) > 64) store_some((typename Stored<T>::lane*)p, packed, lanes);
  else store_bits(p, packed, (1u << lanes) - 1);
#else
  else store_some((typename Stored<T>::lane*)p, packed, lanes);
#endif
}

template <class T, class V> CE_HELPER void store_where(T* p, V x, Mask<V> mask) {
  const auto packed = pack<T>(x);
#ifdef CE_MASK_REGISTERS
  store_bits(p, packed, mask_bits(mask));
#else
  if (!any(~mask)) return store(p, x);
#ifdef CE_MASK_VECTORS
  if constexpr (has_masked_moves<Packed<T, V>>) {
    asm("vmaskmovps %1, %2, %0" : "+m"(*(char(*)[sizeof packed])p) : "x"(packed), "x"(as_wide_as<Packed<T, V>>(mask)));
    return;
  }
#endif
  for (int lane = 0; lane < width<V>; ++lane)
    if (mask[lane]) ((typename Stored<T>::lane*)p)[lane] = packed[lane];
#endif
}

// ---- Running a kernel. args[0] is its number of tasks, and args[1] an estimate of its work ----

// Below this many element-ops, about 4 microseconds, waking the other threads costs more than it saves.
constexpr i64 WORTH_THREADS = 1 << 17;

// `tasks * part / whole`, with no overflow.
inline i64 share_of(i64 tasks, i64 part, i64 whole) {
  return part == whole ? tasks : (i64)((double)tasks * part / whole);
}

constexpr int OUT_OF_MEMORY = 1;

__attribute__((noinline)) inline int share(int (*kernel)(const i64*, i64, i64), const i64* args) {
  const i64 tasks = args[0];
  int status = 0;
  parallel(tasks > 1 && args[1] >= WORTH_THREADS, [&](int thread, int threads) {
    const int own = kernel(args, tasks * thread / threads, tasks * (thread + 1) / threads);
    if (own) __atomic_store_n(&status, own, __ATOMIC_RELAXED);
  });
  return status;
}

}  // namespace ce
