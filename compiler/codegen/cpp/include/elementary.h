// Elementary functions on vectors of float or double: 2 to 16 lanes that fit one register.
//
// Each is within 4 ulp of the exact result, and treats NaN, infinities, signed zero and subnormals as eager does.
// Rare functions go lane by lane through libm, as do most on doubles but exp, log, tanh, sin, cos and their kin.
// The coefficients come from tests/sweeps/fit_elementary.py.
// No system header is included: immintrin.h alone takes longer to parse than a kernel takes to build.

namespace ce {
namespace detail {

template <class T, int lanes> struct VectorOf { typedef T type __attribute__((vector_size(lanes * sizeof(T)))); };
template <class V> using ElementOf = decltype(+V{}[0]);
template <class V> using BitsOf = decltype(V{} < V{});
template <class V> constexpr int lanes_of = sizeof(V) / sizeof(ElementOf<V>);
template <class V> constexpr bool is_float = sizeof(ElementOf<V>) == 4;
template <class T, class V> using Like = typename VectorOf<T, lanes_of<V>>::type;

// Which instructions a vector of type V can use. Those of 8 bytes take the portable path.
#define CE_WHOLE_REGISTER(V) (sizeof(V) >= 16)
#ifdef __AVX512VL__
#define CE_AVX512(V) (sizeof(V) >= 16)
#define CE_AVX512_ASM(...) asm(__VA_ARGS__)
#else
#define CE_AVX512(V) (sizeof(V) == 0)
#define CE_AVX512_ASM(...)
#endif
#if defined(__FMA__) || defined(__aarch64__)
#define CE_FUSES(V) (sizeof(V) >= 16)
#else
#define CE_FUSES(V) (sizeof(V) == 0)
#endif

#define CE_FUNCTION template <class V> inline __attribute__((always_inline)) V
#define CE_EACH_LANE(expression) \
  ({ V each{}; _Pragma("GCC unroll 1") for (int i = 0; i < detail::lanes_of<V>; ++i) each[i] = expression; each; })

// One instruction on x86 or on Arm, in its float or its double form.
#if defined(__AVX__)
#define CE_INSTRUCTION(x86, operands, arm, fallback)                                   \
  if constexpr (!CE_WHOLE_REGISTER(V)) x = fallback;                                   \
  else if constexpr (detail::is_float<V>) asm(x86 "ps " operands : "=v"(x) : "v"(x));  \
  else asm(x86 "pd " operands : "=v"(x) : "v"(x));                                     \
  return x;
#elif defined(__aarch64__)
#define CE_INSTRUCTION(x86, operands, arm, fallback)                                   \
  if constexpr (!CE_WHOLE_REGISTER(V)) x = fallback;                                   \
  else if constexpr (detail::is_float<V>) asm(arm " %0.4s, %1.4s" : "=w"(x) : "w"(x)); \
  else asm(arm " %0.2d, %1.2d" : "=w"(x) : "w"(x));                                    \
  return x;
#else
#define CE_INSTRUCTION(x86, operands, arm, fallback) return fallback;
#endif
#ifdef __AVX512VL__
#define CE_ROUND "vrndscale"
#else
#define CE_ROUND "vround"
#endif

CE_FUNCTION all(double value) { return static_cast<ElementOf<V>>(value) - V{}; }
CE_FUNCTION sign_of(V x) { return (V)((BitsOf<V>)x & (BitsOf<V>)all<V>(-0.0)); }
CE_FUNCTION flip(V x, V sign) { return (V)((BitsOf<V>)x ^ (BitsOf<V>)sign); }

// Both keep a NaN in x.
CE_FUNCTION at_most(V x, double limit) {
#ifdef __AVX__
  if constexpr (CE_WHOLE_REGISTER(V) && is_float<V>) {
    asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(all<V>(limit)));
    return x;
  }
#endif
  return x > all<V>(limit) ? all<V>(limit) : x;
}
CE_FUNCTION at_least(V x, double limit) {
#ifdef __AVX__
  if constexpr (CE_WHOLE_REGISTER(V) && is_float<V>) {
    asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(all<V>(limit)));
    return x;
  }
#endif
  return x < all<V>(limit) ? all<V>(limit) : x;
}

template <class Mask> inline __attribute__((always_inline)) bool any_lane(Mask mask) {
  const auto words = (typename VectorOf<long long, sizeof(Mask) / 8>::type)mask;
  long long found = 0;
#pragma GCC unroll 8
  for (unsigned i = 0; i < sizeof(Mask) / 8; ++i) found |= words[i];
  return found != 0;
}

}  // namespace detail

CE_FUNCTION abs(V x) { return (V)((detail::BitsOf<V>)x & ~(detail::BitsOf<V>)detail::all<V>(-0.0)); }
CE_FUNCTION copysign(V x, V y) { return (V)((detail::BitsOf<V>)abs(x) | (detail::BitsOf<V>)detail::sign_of(y)); }
CE_FUNCTION sqrt(V x) { CE_INSTRUCTION("vsqrt", "%1, %0", "fsqrt", CE_EACH_LANE(__builtin_sqrt(x[i]))) }
CE_FUNCTION rsqrt(V x) { return detail::all<V>(1) / sqrt(x); }
CE_FUNCTION round(V x) { CE_INSTRUCTION(CE_ROUND, "$8, %1, %0", "frintn", CE_EACH_LANE(__builtin_rint(x[i]))) }
CE_FUNCTION floor(V x) { CE_INSTRUCTION(CE_ROUND, "$9, %1, %0", "frintm", CE_EACH_LANE(__builtin_floor(x[i]))) }
CE_FUNCTION ceil(V x) { CE_INSTRUCTION(CE_ROUND, "$10, %1, %0", "frintp", CE_EACH_LANE(__builtin_ceil(x[i]))) }
CE_FUNCTION trunc(V x) { CE_INSTRUCTION(CE_ROUND, "$11, %1, %0", "frintz", CE_EACH_LANE(__builtin_trunc(x[i]))) }

// a * b + c, rounded once where the CPU has the instruction and twice where it has not.
CE_FUNCTION fma(V a, V b, V c) {
#if defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#else
  constexpr int bytes = sizeof(V);
  constexpr bool single = detail::is_float<V>;
#if defined(__AVX512F__)
  if constexpr (bytes == 64 && single) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
  if constexpr (bytes == 64 && !single) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
#if defined(__FMA__)
  if constexpr (bytes == 32 && single) return __builtin_ia32_vfmaddps256(a, b, c);
  if constexpr (bytes == 32 && !single) return __builtin_ia32_vfmaddpd256(a, b, c);
  if constexpr (bytes == 16 && single) return __builtin_ia32_vfmaddps(a, b, c);
  if constexpr (bytes == 16 && !single) return __builtin_ia32_vfmaddpd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (bytes == 16 && single) return __builtin_aarch64_fmav4sf(a, b, c);
  if constexpr (bytes == 16 && !single) return __builtin_aarch64_fmav2df(a, b, c);
#endif
#if defined(__FMA__) || defined(__aarch64__)
  if constexpr (bytes == 8) return V{__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1])};
#endif
  return a * b + c;
#endif
}

namespace detail {

constexpr float infinity = __builtin_inff();
constexpr double ln2 = 0.6931471805599453, log2e = 1.4426950408889634, pi = 3.141592653589793;
// Adding this rounds a float to a whole number, and leaves that number in the low bits of the sum.
constexpr float rounder = 0x1.8p23f;

// c0 + c1 x + c2 x^2 + ...
template <class V, class... Rest> inline __attribute__((always_inline)) V polynomial(V x, double c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return all<V>(c0);
  else return fma(polynomial(x, rest...), x, all<V>(c0));
}

// x * 2^n for a whole n in [-250, 250], overflowing and underflowing as a product does.
CE_FUNCTION scale(V x, V n) {
  if constexpr (CE_AVX512(V)) {
    CE_AVX512_ASM("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
    return x;
  } else {
    const auto biased = (BitsOf<V>)(n + (rounder + 254)), half = biased >> 1;
    return x * (V)(half << 23) * (V)((biased - half) << 23);
  }
}

// Returns r, where x = n ln 2 + r. The first part of ln 2 is short, so that its product with n is exact.
CE_FUNCTION reduce_by_ln2(V x, V& n) {
  n = fma(x, all<V>(log2e), all<V>(rounder)) - rounder;
  return fma(n, all<V>(0x1.62e4p-1 - ln2), fma(n, all<V>(-0x1.62e4p-1), x));
}

// e^r times a power of two.
CE_FUNCTION exp_near_zero(V r, double by = 1) {
  return polynomial(r, by, by * 0.9999997f, by * 0.49999145f, by * 0.16667654f, by * 0.04189857f, by * 0.008289179f);
}

// Returns r, where x = n ln 2 + r, and gives 2^(n + shift), which must be a normal float.
CE_FUNCTION reduce_in_range(V x, int shift, V& power) {
  const float bias = rounder + 127 + shift;
  const V biased = fma(x, all<V>(log2e), all<V>(bias)), n = biased - bias;
  power = (V)((BitsOf<V>)biased << 23);
  return fma(n, all<V>(0x1.62e4p-1 - ln2), fma(n, all<V>(-0x1.62e4p-1), x));
}

CE_FUNCTION expm1_near_zero(V r) {
  return fma(polynomial(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366274f, 0.0013870718f), r * r, r);
}

// e^x - 1 for |x| < 80, without the sign of a zero.
CE_FUNCTION expm1_in_range(V x) {
  V power;
  const V r = reduce_in_range(x, 0, power);
  return fma(expm1_near_zero(r), power, power - 1);
}

// For doubles: e^r - 1, where x = n ln 2 + r. Also gives 2^n as two factors, since it may be out of range.
CE_FUNCTION reduced_expm1_of_double(V x, V& low, V& high) {
  const V biased = fma(x, all<V>(log2e), all<V>(0x1.8p52 + 2046)), n = biased - (0x1.8p52 + 2046);
  const V r = fma(n, all<V>(-0x1.a39ef35793c76p-33), fma(n, all<V>(-0x1.62e42feep-1), x));
  const auto bits = (Like<unsigned long long, V>)biased, half = bits >> 1;
  low = (V)(half << 52), high = (V)((bits - half) << 52);
  const V tail = polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
                            1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  return fma(tail, r * r, r);
}

// Returns m in [0.75, 1.5), where x = m * 2^e. Zero and infinity give an infinite e; other non-numbers a NaN.
CE_FUNCTION split(V x, V& e) {
  if constexpr (CE_AVX512(V)) {
    V m, of_x, of_m;
    CE_AVX512_ASM("vgetmantps $15, %1, %0" : "=v"(m) : "v"(x));
    CE_AVX512_ASM("vgetexpps %1, %0" : "=v"(of_x) : "v"(x));
    CE_AVX512_ASM("vgetexpps %1, %0" : "=v"(of_m) : "v"(m));
    e = of_x - of_m;
    return m;
  } else {
    const auto subnormal = x < 0x1p-126f;
    const auto bits = (BitsOf<V>)(subnormal ? x * 0x1p23f : x);
    const auto exponent = (bits - 0x3f400000) >> 23;
    e = __builtin_convertvector(exponent - (subnormal & 23), V);
    e = x < infinity ? e : x;
    e = x > 0 ? e : x == 0 ? all<V>(-infinity) : all<V>(__builtin_nan(""));
    return (V)(bits - (exponent << 23));
  }
}

CE_FUNCTION log1p_near_zero(V f) {
  const V tail = polynomial(
      f, -0.5000006f, 0.3333355f, -0.24993494f, 0.19977102f, -0.16822079f, 0.149831f, -0.12070254f, 0.054175418f);
  return fma(tail, f * f, f);
}

// log2 of floats, as doubles good to 1e-11. The result may be wider than a register, so it is not returned.
template <class V> inline __attribute__((always_inline)) void wide_log2(V x, Like<double, V>& result) {
  using Wide = Like<double, V>;
  V e;
  const Wide m = __builtin_convertvector(split(x, e), Wide), s = (m - 1) / (m + 1), t = s * s;
  const Wide artanh = s * (1 + t * (1. / 3 + t * (1. / 5 + t * (1. / 7 + t * (1. / 9 + t * (1. / 11 + t / 13))))));
  result = artanh * (2 * log2e) + __builtin_convertvector(e, Wide);
}

// log of positive, normal, finite doubles. With x = (1 + f) 2^e and s = f / (2 + f), log(1 + f) is 2 artanh(s).
CE_FUNCTION log_of_ordinary_double(V x) {
  const auto bits = (Like<unsigned long long, V>)x, biased = (bits + 0x95f619980c433) >> 52;  // steps at sqrt(2)
  const V e = (V)(biased | 0x4330000000000000) - (0x1p52 + 1023), f = (V)(bits - ((biased - 1023) << 52)) - 1;
  const V s = f / (f + 2), t = s * s;
  const V tail = t * polynomial(t, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21);
  return fma(e, all<V>(0x1.62e42feep-1), f - (s * (f - tail) - e * 0x1.a39ef35793c76p-33));
}

// x - n pi, with pi in three parts. It needs fused multiply-adds, and |x| below `largest_angle`.
constexpr float largest_angle = 32768;
CE_FUNCTION reduce_by_pi(V x, V n) {
  x = fma(n, all<V>(is_float<V> ? -0x1.921fb6p+1 : -0x1.921fb54442d18p+1), x);
  x = fma(n, all<V>(is_float<V> ? 0x1.777a5cp-24 : -0x1.1a62633145c07p-53), x);
  return fma(n, all<V>(is_float<V> ? 0x1.ee59dap-49 : 0x1.f1976b7ed8fbcp-109), x);
}

// The same as `rounder`, for either type; and the sign bit, where such a sum holds an odd number.
CE_FUNCTION rounder_for() { return all<V>(is_float<V> ? rounder : 0x1.8p52); }
CE_FUNCTION sign_if_odd(V shifted) { return (V)((BitsOf<V>)shifted << (8 * sizeof(ElementOf<V>) - 1)); }

CE_FUNCTION sin_near_zero(V r) {
  const V t = r * r;
  V tail;
  if constexpr (is_float<V>) tail = polynomial(t, -0.16666658f, 0.00833303f, -0.00019806842f, 2.5994661e-06f);
  else tail = polynomial(t, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800,
                         -1. / 1307674368e3, 1. / 355687428096e3, -1. / 121645100408832e3, 1. / 5109094217170944e4);
  return at_least(at_most(fma(tail, t * r, r), 1), -1);
}

// asin of |x| up to a half; beyond that, asin(sqrt((1 - |x|) / 2)).
CE_FUNCTION asin_reduced(V a) {
  const V t = a > 0.5f ? fma(a, all<V>(-0.5), all<V>(0.5)) : a * a, r = a > 0.5f ? sqrt(t) : a;
  return fma(polynomial(t, 0.16666752f, 0.074953094f, 0.045469157f, 0.024184698f, 0.042158514f), t * r, r);
}

CE_FUNCTION atan_up_to_one(V r) {
  const V t = r * r;
  const V tail = polynomial(t, -0.33333153f, 0.19993769f, -0.14211023f, 0.1066588f, -0.075519525f, 0.04320879f,
                            -0.016366042f, 0.0029202201f);
  return fma(tail, t * r, r);
}

// erf of a in [0, 3.875), from sixteen polynomials. Each coefficient is one permute of a register.
CE_FUNCTION erf_by_table(V a) {
  static constexpr V table[6] = {
      {0.0f, 0.2763264f, 0.5204999f, 0.71115565f, 0.8427008f, 0.92290014f, 0.96610516f, 0.9866717f, 0.9953223f,
       0.9985373f, 0.999593f, 0.9998994f, 0.9999779f, 0.9999957f, 0.9999993f, 0.9999999f},
      {1.1283792f, 1.0600142f, 0.87878263f, 0.6429311f, 0.4151075f, 0.23652112f, 0.11893029f, 0.052774996f,
       0.020666987f, 0.0071423193f, 0.002178284f, 0.0005862773f, 0.00013925305f, 2.9189026e-05f, 5.3994268e-06f,
       1.051488e-06f},
      {-1.4657645e-05f, -0.264999f, -0.43938842f, -0.4822046f, -0.4151012f, -0.29565987f, -0.1784061f, -0.09236493f,
       -0.041345287f, -0.016079353f, -0.0054308325f, -0.0016167931f, -0.00040602268f, -0.00010056915f,
       -3.3093915e-05f, 1.0339459e-05f},
      {-0.3755479f, -0.3091977f, -0.14648037f, 0.026774058f, 0.13837104f, 0.16753395f, 0.13875219f, 0.09015779f,
       0.04822297f, 0.021724533f, 0.008350069f, 0.0027603f, 0.00078905374f, 0.0001957885f, 4.2288306e-05f,
       7.967619e-06f},
      {-0.0072885533f, 0.12609287f, 0.18212776f, 0.15066849f, 0.06885349f, -0.00528653f, -0.043615215f, -0.047406543f,
       -0.033713885f, -0.018544458f, -0.009617338f, -0.0029943564f, -0.001806388f, 7.405231e-05f, 0.0008387335f,
       -0.000886584f},
      {0.14120135f, 0.08113457f, 0.0083299f, -0.052082676f, -0.06905891f, -0.047003124f, -0.014937087f, 0.0065022684f,
       0.013032393f, 0.010647667f, 0.00612734f, 0.0027714495f, 0.001025632f, 0.00031781444f, 8.349112e-05f,
       1.8754425e-05f},
  };
  const V nearest = a + rounder / 4, t = a - (nearest - rounder / 4);
  V sum, coefficient;
  CE_AVX512_ASM("vpermps %2, %1, %0" : "=v"(sum) : "v"(nearest), "v"(table[5]));
#pragma GCC unroll 5
  for (int power = 4; power >= 0; --power) {
    CE_AVX512_ASM("vpermps %2, %1, %0" : "=v"(coefficient) : "v"(nearest), "v"(table[power]));
    sum = fma(sum, t, coefficient);
  }
  return sum;
}

}  // namespace detail

// The body that follows is for floats. Doubles go to libm's function of the same name.
#define CE_FLOATS(name) \
  using namespace detail; \
  if constexpr (!is_float<V>) return CE_EACH_LANE(__builtin_##name(x[i])); else

CE_FUNCTION exp(V x) {
  using namespace detail;
  if constexpr (!is_float<V>) {
    V low, high;
    const V near = reduced_expm1_of_double(at_least(at_most(x, 710), -746), low, high);
    return (near + 1) * low * high;
  } else {
    V n;
    const V r = reduce_by_ln2(at_most(x, 90), n);
    const V near = exp_near_zero(r);
    // A product that underflows can take a hundred cycles, and half of the scores in a causal softmax would.
    const auto kept = ~(x < -104);
    return scale((V)((BitsOf<V>)near & kept), (V)((BitsOf<V>)n & kept));
  }
}

// The next two have the bits of `exp`. Each needs only a part of its range, which saves a third of the instructions.
CE_FUNCTION exp_of_nonpositive(V x) {
  using namespace detail;
  if constexpr (!is_float<V> || CE_AVX512(V)) {
    return exp(x);
  } else {
    V power;
    const V r = reduce_in_range(at_least(x, -104), 63, power);
    return exp_near_zero(r, 0x1p-63) * (V)((BitsOf<V>)power & ~(x < -104));
  }
}

CE_FUNCTION one_plus_exp(V x) {
  using namespace detail;
  if constexpr (!is_float<V>) {
    return 1 + exp(x);
  } else {
    V power;
    const V r = reduce_in_range(at_least(at_most(x, 89), -30), -1, power);
    return fma(exp_near_zero(r, 2), power, all<V>(1));
  }
}

CE_FUNCTION exp2(V x) {
  CE_FLOATS(exp2) {
    x = at_least(at_most(x, 130), -160);
    const V n = (x + rounder) - rounder, f = x - n;
    return scale(polynomial(f, 1, 0.6931472f, 0.24022648f, 0.0555036f, 0.009618506f, 0.0013390809f, 1.5326471e-4f), n);
  }
}

CE_FUNCTION expm1(V x) {
  CE_FLOATS(expm1) { return x > 20 ? exp(x) : copysign(expm1_in_range(at_least(at_most(x, 20), -20)), x); }
}

CE_FUNCTION sigmoid(V x) { return 1 / one_plus_exp(-x); }

CE_FUNCTION log(V x) {
  using namespace detail;
  if constexpr (!is_float<V>) {
    if (any_lane(~((x >= 0x1p-1022) & (x < infinity)))) return CE_EACH_LANE(__builtin_log(x[i]));
    return log_of_ordinary_double(x);
  } else {
    V e;
    const V fraction = log1p_near_zero(split(x, e) - 1);
    return fma(e, all<V>(ln2), fraction);
  }
}

CE_FUNCTION log2(V x) {
  CE_FLOATS(log2) {
    V e;
    const V fraction = log1p_near_zero(split(x, e) - 1);
    return fma(fraction, all<V>(log2e), e);
  }
}

// In double, so that a power of ten gives a whole number.
CE_FUNCTION log10(V x) {
  CE_FLOATS(log10) {
    Like<double, V> wide;
    wide_log2(x, wide);
    return __builtin_convertvector(wide * 0.3010299956639812, V);
  }
}

// log(u), corrected for what was lost in rounding u = 1 + x.
CE_FUNCTION log1p(V x) {
  const V u = 1 + x, lost = x - (u - 1);
  return u == 1 ? x : log(u) + (abs(lost) > 0 ? lost / u : V{});
}

CE_FUNCTION tanh(V x) {
  using namespace detail;
  const V a = at_most(abs(x), 20);
  V t, low, high;
  if constexpr (is_float<V>) t = expm1_in_range(a + a);
  else t = reduced_expm1_of_double(a + a, low, high), t = fma(t, low * high, low * high - 1);
  return flip(t / (t + 2), sign_of(x));
}

// Halved while scaling, since e^|x| overflows before the result does.
CE_FUNCTION cosh(V x) {
  CE_FLOATS(cosh) {
    V n;
    const V r = reduce_by_ln2(at_most(abs(x), 91), n), half_exp = scale(expm1_near_zero(r) + 1, n - 1);
    return half_exp + 0.25f / half_exp;
  }
}

CE_FUNCTION sinh(V x) {
  CE_FLOATS(sinh) {
    const V a = abs(x), t = expm1_in_range(at_most(a, 20));
    return flip(a > 20 ? cosh(a) : (t + t / (t + 1)) * 0.5f, sign_of(x));
  }
}

CE_FUNCTION asinh(V x) {
  CE_FLOATS(asinh) {
    const V a = abs(x), t = a * a;
    const V result = log1p(a > 0x1p26f ? a : a + t / (1 + sqrt(1 + t)));
    return flip(a > 0x1p26f ? result + float(ln2) : result, sign_of(x));
  }
}

CE_FUNCTION acosh(V x) {
  CE_FLOATS(acosh) {
    const V t = x - 1, result = log1p(x > 0x1p26f ? x : t + sqrt(t * (x + 1)));
    return x < 1 ? all<V>(__builtin_nan("")) : x > 0x1p26f ? result + float(ln2) : result;
  }
}

CE_FUNCTION atanh(V x) {
  CE_FLOATS(atanh) {
    const V a = abs(x);
    return flip(0.5f * log1p((a + a) / (1 - a)), sign_of(x));
  }
}

CE_FUNCTION erf(V x) {
  CE_FLOATS(erf) {
    if constexpr (CE_AVX512(V) && sizeof(V) == 64) {
      return flip(erf_by_table(at_most(abs(x), 3.87499)), sign_of(x));
    } else {
      const V a = at_most(abs(x), 4);
      const V log_erfc = a * polynomial(a, -1.1283792f, -0.6366152f, -0.102829896f, 0.019391209f, -0.00035357705f,
                                        -0.0010868099f, 0.0002824493f, -1.1006931e-05f, -3.5285047e-06f);
      return copysign(expm1_in_range(log_erfc), x);
    }
  }
}

CE_FUNCTION sin(V x) {
  using namespace detail;
  const V a = abs(x), shifted = fma(a, all<V>(1 / pi), rounder_for<V>());
  if (!CE_FUSES(V) || any_lane(a > largest_angle))
    return CE_EACH_LANE(is_float<V> ? __builtin_sinf(x[i]) : __builtin_sin(x[i]));
  return flip(sin_near_zero(reduce_by_pi(a, shifted - rounder_for<V>())), flip(sign_of(x), sign_if_odd(shifted)));
}

CE_FUNCTION cos(V x) {
  using namespace detail;
  const V a = abs(x), shifted = fma(a, all<V>(1 / pi), all<V>(0.5)) + rounder_for<V>();
  if (!CE_FUSES(V) || any_lane(a > largest_angle))
    return CE_EACH_LANE(is_float<V> ? __builtin_cosf(x[i]) : __builtin_cos(x[i]));
  const V result = flip(sin_near_zero(reduce_by_pi(a, shifted - rounder_for<V>() - 0.5f)), sign_if_odd(shifted));
  return a < all<V>(is_float<V> ? 0x1p-12 : 0x1p-27) ? all<V>(1) : result;
}

CE_FUNCTION tan(V x) {
  CE_FLOATS(tan) {
    const V a = abs(x), shifted = fma(a, all<V>(2 / pi), all<V>(rounder));
    if (!CE_FUSES(V) || any_lane(a > largest_angle)) return CE_EACH_LANE(__builtin_tan(x[i]));
    const V r = reduce_by_pi(a, (shifted - rounder) * 0.5f), t = r * r;
    const V tail = polynomial(t, 0.333331f, 0.13340303f, 0.053286724f, 0.024874305f, 0.0024087061f, 0.009805288f);
    const V near = fma(tail, t * r, r);
    return flip(((BitsOf<V>)shifted & 1) != 0 ? -1 / near : near, sign_of(x));
  }
}

CE_FUNCTION asin(V x) {
  CE_FLOATS(asin) {
    const V a = abs(x), near = asin_reduced(a);
    return flip(a > 0.5f ? fma(near, all<V>(-2), all<V>(pi / 2)) : near, sign_of(x));
  }
}

CE_FUNCTION acos(V x) {
  CE_FLOATS(acos) {
    const V near = flip(asin_reduced(abs(x)), sign_of(x));
    return x > 0.5f ? 2 * near : x < -0.5f ? float(pi) + 2 * near : float(pi / 2) - near;
  }
}

CE_FUNCTION atan(V x) {
  CE_FLOATS(atan) {
    const V a = abs(x), near = atan_up_to_one(a > 1 ? 1 / a : a);
    return flip(a > 1 ? float(pi / 2) - near : near, sign_of(x));
  }
}

// 2^(y log2 x) in double, so that a result which a float can hold comes out exact.
// Lanes with a negative x, or with a logarithm that is not finite, go to libm.
CE_FUNCTION pow(V x, V y) {
  using namespace detail;
  if constexpr (!is_float<V>) {
    return CE_EACH_LANE(__builtin_pow(x[i], y[i]));
  } else {
    using Wide = Like<double, V>;
    Wide exponent;
    wide_log2(x, exponent);
    exponent *= __builtin_convertvector(y, Wide);
    const V rough = __builtin_convertvector(exponent, V), n = (rough + rounder) - rounder;
    const Wide r = (exponent - __builtin_convertvector(n, Wide)) * ln2;
    const Wide tail = 1. / 120 + r * (1. / 720 + r * (1. / 5040 + r * (1. / 40320 + r * (1. / 362880))));
    const Wide power = 1 + r * (1 + r * (1. / 2 + r * (1. / 6 + r * (1. / 24 + r * tail))));
    const V result = scale(__builtin_convertvector(power, V), n);
    const auto unusual = ~(abs(rough) < 250);
    return any_lane(unusual) ? CE_EACH_LANE(unusual[i] ? __builtin_powf(x[i], y[i]) : result[i]) : result;
  }
}

CE_FUNCTION atan2(V y, V x) {
  using namespace detail;
  if constexpr (!is_float<V>) {
    return CE_EACH_LANE(__builtin_atan2(y[i], x[i]));
  } else {
    const V a = abs(y), b = abs(x);
    const V ratio = a == b ? (a == 0 ? a : all<V>(1)) : (a > b ? b : a) / (a > b ? a : b);  // equal infinities too
    const V near = atan_up_to_one(ratio), acute = a > b ? float(pi / 2) - near : near;
    return flip((BitsOf<V>)x < 0 ? float(pi) - acute : acute, sign_of(y));
  }
}

// Lanes whose squares overflow, or lose bits to underflow, go to libm.
CE_FUNCTION hypot(V x, V y) {
  using namespace detail;
  const V squares = fma(x, x, y * y), result = sqrt(squares);
  const auto unusual = ~((squares > all<V>(0x1p-100)) & (squares < all<V>(infinity))) & ((x != 0) | (y != 0));
  return any_lane(unusual) ? CE_EACH_LANE(unusual[i] ? __builtin_hypot(x[i], y[i]) : result[i]) : result;
}

// Exact. The rounded quotient is at most one too large, and a fused multiply-add leaves the rest with no error.
CE_FUNCTION fmod(V x, V y) {
  using namespace detail;
  const V a = abs(x), b = abs(y), quotient = trunc(a / b), rest = fma(-quotient, b, a);
  if (!CE_FUSES(V) || any_lane(~((quotient < all<V>(is_float<V> ? 0x1p23 : 0x1p52)) & (b < all<V>(infinity)))))
    return CE_EACH_LANE(__builtin_fmod(x[i], y[i]));
  return copysign(rest < 0 ? rest + b : rest, x);
}

CE_FUNCTION erfc(V x) { return CE_EACH_LANE(__builtin_erfc(x[i])); }
CE_FUNCTION lgamma(V x) { return CE_EACH_LANE(__builtin_lgamma(x[i])); }
CE_FUNCTION nextafter(V x, V y) {
  return CE_EACH_LANE(detail::is_float<V> ? __builtin_nextafterf(x[i], y[i]) : __builtin_nextafter(x[i], y[i]));
}

#undef CE_FLOATS
#undef CE_FUNCTION
#undef CE_EACH_LANE
#undef CE_INSTRUCTION
#undef CE_ROUND
#undef CE_FUSES
#undef CE_AVX512
#undef CE_AVX512_ASM
#undef CE_WHOLE_REGISTER

}  // namespace ce
