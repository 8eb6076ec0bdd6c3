// What all routines share: the widest float vector, partial loads and stores, transposition, and scratch memory.
// Needs: threads.h

extern "C" {
void* aligned_alloc(__SIZE_TYPE__ alignment, __SIZE_TYPE__ bytes);
void free(void* memory);
}

#define CE_INLINE inline __attribute__((always_inline))
#define CE_OUT_OF_LINE static __attribute__((noinline))
#define CE_UNROLLED _Pragma("GCC unroll 32")

namespace ce {

#if defined(__AVX512F__)
constexpr long lanes = 16;
#elif defined(__AVX2__)
constexpr long lanes = 8;
#else
constexpr long lanes = 4;
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int vector_registers = 32;
#else
constexpr int vector_registers = 16;
#endif

typedef float Vec __attribute__((vector_size(lanes * 4)));
typedef int Ints __attribute__((vector_size(lanes * 4)));
typedef float UnalignedVec __attribute__((vector_size(lanes * 4), aligned(4)));

constexpr long cache_line = 64;

static const float zero = 0;  // stands for every term of an empty sum

// What a routine returns.
enum Status { done = 0, out_of_memory = 1 };

// Forking and joining takes a few microseconds, in which one core does about this many multiply-adds.
constexpr double work_worth_threads = 2e5;

CE_INLINE long min(long a, long b) { return a < b ? a : b; }
CE_INLINE long max(long a, long b) { return a > b ? a : b; }
CE_INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }
CE_INLINE long round_up(long a, long b) { return ceil_div(a, b) * b; }
// The size of the fewest equal blocks, none above `limit`, that cover `total`.
CE_INLINE long even_block(long total, long limit) { return ceil_div(total, max(1, ceil_div(total, max(1, limit)))); }

// Of one core, or 0 if the CPU does not tell.
CE_INLINE long level_2_bytes() {
#ifdef __x86_64__
  unsigned leaf = 0x80000006, unused, sizes, also_unused;
  asm("cpuid" : "+a"(leaf), "=b"(unused), "=c"(sizes), "=d"(also_unused));
  return (sizes >> 16) * 1024L;
#else
  return 0;
#endif
}

struct Range {
  long begin, end;
  CE_INLINE long size() const { return end - begin; }
};

// Part `part` of `parts` of [0, total), cut at multiples of `grain`.
CE_OUT_OF_LINE Range share(long total, long part, long parts, long grain = 1) {
  const long grains = ceil_div(total, grain);
  return {min(total, grains * part / parts * grain), min(total, grains * (part + 1) / parts * grain)};
}

// Numbered tasks for a pool. A thread does its own share in order, and then helps its neighbours with theirs: cores
// differ in speed when they are of two kinds, or when one is shared with another program.
class Tasks {
 public:
  CE_INLINE Tasks(long total, long threads) : total(total), shares(min(threads, most_shares)) {
    for (long owner = 0; owner < shares; ++owner) taken[owner].count = 0;
  }

  // One thread's way through them.
  struct Worker {
    Tasks& tasks;
    long thread, threads;
    long owner = thread, task = -1, count = 0, end = 0;  // it has `count` tasks from `task`, of a share up to `end`

    // Takes a task, if one is left.
    CE_INLINE bool next() {
      return next_run([](long first, long left) { return 1L; });
    }

    // Takes `length(first, how many are left in the share)` neighbouring tasks.
    template <class Length>
    __attribute__((noinline)) bool next_run(const Length& length) {
      const long helped = threads < tasks.shares ? tasks.shares : min(most_helped, tasks.shares);
      for (; owner < thread + helped; ++owner) {
        const Range range = share(tasks.total, owner % tasks.shares, tasks.shares);
        long* const counter = &tasks.taken[owner % tasks.shares].count;
        long taken = __atomic_load_n(counter, __ATOMIC_RELAXED);
        while ((task = range.begin + taken) < (end = range.end)) {
          count = length(task, end - task);
          if (__atomic_compare_exchange_n(counter, &taken, taken + count, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            return true;
        }
      }
      return false;
    }
  };

 private:
  static constexpr long most_shares = 256, most_helped = 4;
  long total, shares;
  struct alignas(64) { long count; } taken[most_shares];
};

CE_INLINE Vec splat(float x) { return x - Vec{}; }
CE_INLINE Vec load(const float* from) { return *(const UnalignedVec*)from; }
CE_INLINE void store(float* to, Vec x) { *(UnalignedVec*)to = x; }

// GCC would load it again for each use, and a loop of multiply-adds then waits for its loads.
CE_INLINE Vec load_once(const float* from) {
  Vec x = load(from);
#ifdef __AVX2__
  asm("" : "+v"(x));
#endif
  return x;
}

CE_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#elif defined(__AVX512F__)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(__AVX2__)
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__)
  return __builtin_aarch64_fmav4sf(a, b, c);
#else
  return a * b + c;
#endif
}

// As multiply_add, but the sum keeps its register. In a loop that uses nearly all, GCC would move sums and spill some.
CE_INLINE Vec add_product(Vec sum, Vec a, Vec b) {
#ifdef __AVX2__
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

// Each gives `b` if either is NaN. GCC would compare and blend where one is a constant.
CE_INLINE Vec larger(Vec a, Vec b) {
#ifdef __AVX2__
  asm("vmaxps %2, %1, %0" : "=v"(b) : "v"(a), "v"(b));
  return b;
#else
  return a > b ? a : b;
#endif
}
CE_INLINE Vec smaller(Vec a, Vec b) {
#ifdef __AVX2__
  asm("vminps %2, %1, %0" : "=v"(b) : "v"(a), "v"(b));
  return b;
#else
  return a < b ? a : b;
#endif
}

CE_INLINE Ints lane_numbers() {
  alignas(64) static constexpr int numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return *(const Ints*)numbers;
}

// The first `count` lanes of a vector (all, if there are more). Memory beyond them is not touched; loads give zeros.
class FirstLanes {
 public:
#if defined(__AVX512F__)
  CE_INLINE FirstLanes(long count) : mask(count >= lanes ? 0xffff : (1u << count) - 1) {}
  CE_INLINE Vec load(const float* from) const { return __builtin_ia32_loadups512_mask(from, Vec{}, mask); }
  CE_INLINE void store(float* to, Vec x) const { __builtin_ia32_storeups512_mask(to, x, mask); }

 private:
  unsigned short mask;
#elif defined(__AVX2__)
  CE_INLINE FirstLanes(long count) : mask(lane_numbers() < int(min(count, lanes))), whole(count >= lanes) {}
  CE_INLINE Vec load(const float* from) const {
    return __builtin_constant_p(whole) && whole ? ce::load(from) : __builtin_ia32_maskloadps256((const Vec*)from, mask);
  }
  CE_INLINE void store(float* to, Vec x) const {  // a masked store takes dozens of cycles on older AMD cores
    whole ? ce::store(to, x) : __builtin_ia32_maskstoreps256((Vec*)to, mask, x);
  }

 private:
  Ints mask;
  bool whole;
#else
  CE_INLINE FirstLanes(long count) : count(count) {}
  CE_INLINE Vec load(const float* from) const { return count >= lanes ? ce::load(from) : load_part(from, count); }
  CE_INLINE void store(float* to, Vec x) const { count >= lanes ? ce::store(to, x) : store_part(to, x, count); }

 private:
  CE_OUT_OF_LINE Vec load_part(const float* from, long count) {
    Vec x{};
    for (long lane = 0; lane < count; ++lane) x[lane] = from[lane];
    return x;
  }
  CE_OUT_OF_LINE void store_part(float* to, Vec x, long count) {
    for (long lane = 0; lane < count; ++lane) to[lane] = x[lane];
  }
  long count;
#endif
};

CE_OUT_OF_LINE void clear(float* to, long floats) {
  for (long i = 0; i < floats; i += lanes) FirstLanes(floats - i).store(to + i, Vec{});
}

// Adds `part` to `total` and clears it, which is how a long sum is kept as a sum of short ones. Whole vectors only.
CE_INLINE void carry_over(float* total, float* part, long floats) {
  for (long i = 0; i < floats; i += lanes) {
    store(total + i, load(total + i) + load(part + i));
    store(part + i, Vec{});
  }
}

template <int... lane> struct LaneList {};
#if defined(__AVX512F__)
using AllLanes = LaneList<0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15>;
#elif defined(__AVX2__)
using AllLanes = LaneList<0, 1, 2, 3, 4, 5, 6, 7>;
#else
using AllLanes = LaneList<0, 1, 2, 3>;
#endif
#ifdef __clang__
#define CE_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define CE_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

// Swaps the odd blocks of `size` lanes in `a` with the even blocks in `b`.
template <int size, int... lane>
CE_INLINE void swap_blocks(Vec& a, Vec& b, LaneList<lane...>) {
  const Vec low = CE_SHUFFLE(a, b, (lane & size ? lane - size + lanes : lane)...);
  b = CE_SHUFFLE(a, b, (lane & size ? lane + lanes : lane + size)...);
  a = low;
}

template <int size = lanes / 2>
CE_INLINE void transpose(Vec (&rows)[lanes]) {
  CE_UNROLLED for (int pair = 0; pair < lanes / 2; ++pair) {
    const int row = pair / size * 2 * size + pair % size;
    swap_blocks<size>(rows[row], rows[row + size], AllLanes{});
  }
  if constexpr (size > 1) transpose<size / 2>(rows);
}

// Every lane of the result holds `combine` of all lanes of x.
template <int size = lanes / 2, class Combine>
CE_INLINE Vec across_lanes(Vec x, Combine combine) {
  Vec other = x;
  swap_blocks<size>(x, other, AllLanes{});
  if constexpr (size == 1) return combine(x, other);
  else return across_lanes<size / 2>(combine(x, other), combine);
}
CE_INLINE float sum_of_lanes(Vec x) { return across_lanes(x, [](Vec a, Vec b) { return a + b; })[0]; }

typedef float Four __attribute__((vector_size(16)));

// The sum of the lanes of each of four vectors, which are used up.
CE_INLINE Four sums_of_four(Vec (&x)[4]) {
  swap_blocks<1>(x[0], x[1], AllLanes{});
  swap_blocks<1>(x[2], x[3], AllLanes{});
  Vec low = x[0] + x[1], high = x[2] + x[3];
  swap_blocks<2>(low, high, AllLanes{});
  const Vec folded = low + high;  // lane i holds a part of sum i % 4
  Four total = ((const Four*)&folded)[0];
  CE_UNROLLED for (int i = 1; i < lanes / 4; ++i) total += ((const Four*)&folded)[i];
  return total;
}

// Memory for the length of a call. Small blocks are kept for the next call, whose pages would otherwise fault anew.
class Scratch {
 public:
  // `slot` only spreads threads over the kept blocks: any value is safe.
  CE_INLINE Scratch(long floats, int slot) : slot(&kept[slot % slots].block), block(take(floats, this->slot)) {}
  CE_INLINE ~Scratch() { give_back(block, slot); }
  Scratch(const Scratch&) = delete;
  // Null if there was no memory.
  CE_INLINE float* data() const { return block ? (float*)(block + 1) : nullptr; }
  static constexpr int shared_slot = 256;  // for a block that all threads use

 private:
  struct alignas(64) Block { long floats; };
  static constexpr int slots = 257;
  static constexpr long largest_kept = 1 << 20;
  struct alignas(64) Slot { Block* block; };  // a cache line each, or threads would wait for each other
  static Slot kept[slots];

  CE_OUT_OF_LINE Block* take(long floats, Block** slot) {
    Block* block = __atomic_exchange_n(slot, nullptr, __ATOMIC_ACQ_REL);
    if (block && block->floats >= floats) return block;
    free(block);
    block = (Block*)aligned_alloc(alignof(Block), sizeof(Block) + round_up(floats * 4, alignof(Block)));
    if (block) block->floats = floats;
    return block;
  }
  CE_OUT_OF_LINE void give_back(Block* block, Block** slot) {
    free(block && block->floats <= largest_kept ? __atomic_exchange_n(slot, block, __ATOMIC_ACQ_REL) : block);
  }
  Block **slot, *block;
};
__attribute__((visibility("hidden"), weak)) Scratch::Slot Scratch::kept[Scratch::slots];

// Runs body(thread, threads, memory) on the pool, each thread with `floats` of scratch memory of its own.
// `work` counts multiply-adds.
template <class Body>
CE_INLINE Status parallel_with_scratch(double work, long floats, const Body& body) {
  Status status = done;
  parallel(work > work_worth_threads, [&](int thread, int threads) {
    const Scratch scratch(floats, thread);
    if (scratch.data()) body(thread, threads, scratch.data());
    else __atomic_store_n(&status, out_of_memory, __ATOMIC_RELAXED);
  });
  return status;
}

}  // namespace ce
