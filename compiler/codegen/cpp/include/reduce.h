// Accumulators. Each takes scalars or vectors: value() gives one total for each lane, and fold() the total of all.
extern "C" {
void* aligned_alloc(__SIZE_TYPE__ alignment, __SIZE_TYPE__ size);
void free(void*);
}

namespace ce {

template <class V, class Op> CE_HELPER Lane<V> fold_lanes(V x, Op op) {
  if constexpr (width<V> == 1) return x[0];
  else if constexpr (width<V> == 2) return op(x[0], x[1]);
  else {
    const auto halves = bitcast<Halves<V>>(x);
    return fold_lanes(op(halves.low, halves.high), op);
  }
}

struct Add { template <class V> CE_INLINE V operator()(V a, V b) const { return a + b; } };
struct Multiply { template <class V> CE_INLINE V operator()(V a, V b) const { return a * b; } };
struct Or { template <class V> CE_INLINE V operator()(V a, V b) const { return a | b; } };
struct And { template <class V> CE_INLINE V operator()(V a, V b) const { return a & b; } };
struct Larger { template <class V> CE_INLINE V operator()(V a, V b) const { return b > a ? b : a; } };
struct Smaller { template <class V> CE_INLINE V operator()(V a, V b) const { return b < a ? b : a; } };

template <class V, class Op> struct Total {
  V total;
  CE_INLINE void start(V identity) { total = identity; }
  CE_INLINE void add(V x) { total = Op()(total, x); }
  CE_INLINE void merge(const Total& other) { add(other.total); }
  CE_INLINE V value() const { return total; }
  CE_INLINE auto fold() const { return fold_lanes(total, Op()); }
};

// Floats accumulate in doubles. That is more accurate than a cascade, needs no bookkeeping, and its two
// independent halves hide the latency of the add.
template <class V, class Op> struct WideTotal {
  typedef Vector<double, width<V> / 2> Wide;
  Wide low, high;
  CE_INLINE static Wide widened(Vector<float, width<V> / 2> half) {
#ifdef __AVX2__
    if constexpr (sizeof(Wide) >= 32) {
      Wide wide;
      asm("vcvtps2pd %1, %0" : "=v"(wide) : "v"(half));
      return wide;
    }
#endif
    return convert<Wide>(half);
  }
  CE_INLINE void start(V identity) { low = high = splat<Wide>(identity[0]); }
  CE_INLINE void add(V x) {
    const auto halves = bitcast<Halves<V>>(x);
    low = Op()(low, widened(halves.low));
    high = Op()(high, widened(halves.high));
  }
  CE_INLINE void merge(const WideTotal& other) { low = Op()(low, other.low), high = Op()(high, other.high); }
  CE_INLINE V value() const {
    typedef Vector<float, width<V> / 2> Half;
    return bitcast<V>(Halves<V>{convert<Half>(low), convert<Half>(high)});
  }
  CE_INLINE float fold() const { return fold_lanes(Op()(low, high), Op()); }
};

template <class Op> struct WideTotal<float, Op> : Total<double, Op> {
  CE_INLINE float value() const { return this->total; }
};

// Along a row, two totals take turns, so that a step need not wait for the one before.
template <class V, class Op> struct TwoTotals {
  V next, other;
  CE_INLINE void start(V identity) { next = other = identity; }
  CE_INLINE void add(V x) { x = Op()(next, x), next = other, other = x; }
  CE_INLINE V value() const { return Op()(next, other); }
  CE_INLINE auto fold() const { return fold_lanes(value(), Op()); }
};

// Along a row, about sixteen vectors are summed as floats before they are widened. That costs less than eager's
// cascade, whose first level is as long, and loses less.
template <class V> struct RowSum {
  static constexpr i64 FEWEST_CARRIED = 16;
  WideTotal<V, Add> done;
  TwoTotals<V, Add> recent;
  i64 count;
  CE_INLINE void start(V zero) { done.start(zero), recent.start(zero), count = 0; }
  CE_INLINE void add(V x) { recent.add(x); }
  // After a stretch of the row, with this many elements.
  CE_INLINE void carry(i64 length) {
    count += (length + width<V> - 1) / width<V>;
    if (count >= FEWEST_CARRIED) done.add(recent.value()), recent.start(V{}), count = 0;
  }
  CE_INLINE float fold() { return done.add(recent.value()), done.fold(); }
};

// The largest or smallest float. NaNs are noted on the side, which keeps them off the critical path.
template <class V, class Op, template <class, class> class Best = Total> struct Extreme {
  Best<V, Op> best;
  decltype(V{} != V{}) nan;
  CE_INLINE void start(V identity) { best.start(identity), nan = V{} != V{}; }
  CE_INLINE void add(V x) { best.add(x), nan |= x != x; }
  CE_INLINE void merge(const Extreme& other) { best.merge(other.best), nan |= other.nan; }
  CE_INLINE V value() const { return nan ? __builtin_nanf("") - V{} : best.value(); }
  CE_INLINE auto fold() const { return any(convert<Mask<V>>(nan)) ? (Lane<V>)__builtin_nan("") : best.fold(); }
};

// `x` in the first `lanes`, and `identity` in the rest.
template <class V> CE_HELPER V padded(V x, int lanes, V identity) {
  return lanes == width<V> ? x : select(first_lanes<Mask<V>>(lanes), x, identity);
}

// One thread's copy of a row, for a value that is dear to compute and that a later sweep needs again.
template <class V> struct Row {
  V* vectors;
  explicit Row(i64 count) : vectors((V*)aligned_alloc(64, (count * sizeof(V) / 64 + 1) * 64)) {}
  ~Row() { free(vectors); }
  CE_INLINE V& operator[](i64 slot) { return vectors[slot]; }
};

// The threads that share the parts of a kernel's rows. All of them run the kernel, also those with no part.
struct Team {
  i64 first, last, parts;
  CE_INLINE bool is_alone() const { return last - first == parts; }
  CE_INLINE i64 start_of(i64 part, i64 rows) const { return rows * part / parts; }
  CE_INLINE void meet() const { barrier(is_alone() ? 1 : 2); }
};

// Accumulators or kept vectors for each part, in memory that a team shares. The team meets before this is destroyed.
template <class Accumulator> struct Parts {
  Accumulator* all;
  i64 parts, width;
  void* own = nullptr;
  __attribute__((noinline)) Parts(const Team& team, i64 width) : parts(team.parts), width(width) {
    const auto allocate = [&] { return own = aligned_alloc(64, (parts * width * sizeof(Accumulator) / 64 + 1) * 64); };
    all = (Accumulator*)(team.is_alone() ? allocate() : made_by_one_thread(allocate));
  }
  CE_INLINE ~Parts() { free(own); }
  CE_INLINE Accumulator& operator[](i64 slot) { return all[slot]; }
  CE_INLINE void put(i64 part, const void* strip, i64 vectors) {
    for (i64 k = 0; k < vectors; ++k) all[part * width + k] = ((const Accumulator*)strip)[k];
  }
  __attribute__((noinline)) void merge(void* strip, i64 vectors) const {
    for (i64 k = 0; k < vectors; ++k) {
      Accumulator total = all[k];
      for (i64 part = 1; part < parts; ++part) total.merge(all[part * width + k]);
      ((Accumulator*)strip)[k] = total;
    }
  }
};

}  // namespace ce
