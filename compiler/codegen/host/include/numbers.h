// Python's arithmetic on sizes and floats, where C++ has another meaning. Dividing by zero gives zero.
namespace host {
namespace {
namespace py {

template <class A, class B> using Common = decltype(A() + B() + i64());
template <class T> constexpr bool is_whole = T(1) / T(2) == 0;

template <class A, class B> Common<A, B> floordiv(A a, B b) {
  if (b == 0) return 0;
  if constexpr (is_whole<Common<A, B>>) return a / b - (a % b != 0 && (a < 0) != (b < 0));
  else return __builtin_floor(a / b);
}

template <class A, class B> Common<A, B> mod(A a, B b) {
  if (b == 0) return 0;
  Common<A, B> rest;
  if constexpr (is_whole<Common<A, B>>) rest = a % b;
  else rest = __builtin_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// A whole number's negative power is a float in Python, so the translator calls this only for other powers.
template <class A, class B> Common<A, B> pow(A base, B exponent) {
  if constexpr (is_whole<Common<A, B>>) {
    i64 power = 1;
    for (i64 left = exponent, factor = base; left > 0; left /= 2, factor *= factor) power *= left % 2 ? factor : 1;
    return power;
  } else {
    return __builtin_pow(base, exponent);
  }
}

template <class A, class B> Common<A, B> min(A a, B b) { return b < a ? b : a; }
template <class A, class B> Common<A, B> max(A a, B b) { return b > a ? b : a; }
template <class A> A abs(A a) { return a < 0 ? -a : a; }
template <class A> i64 floor(A a) { return is_whole<Common<A, A>> ? i64(a) : i64(__builtin_floor(a)); }
template <class A> i64 ceil(A a) { return is_whole<Common<A, A>> ? i64(a) : i64(__builtin_ceil(a)); }
template <class A> i64 round(A a) { return is_whole<Common<A, A>> ? i64(a) : i64(__builtin_nearbyint(a)); }

}  // namespace py
}  // namespace
}  // namespace host
