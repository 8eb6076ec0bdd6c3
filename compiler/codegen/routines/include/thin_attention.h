// Attention of one or two queries, as in decoding, in float32 or half precision. Keys and values are read where they
// lie, once for several of the heads that share them. A query that sees no key gives zeros, as in eager.
// Needs: thin.h heads.h

namespace ce {

// What one query has found in some of the keys. The weights are relative to the largest score.
struct Found {
  float largest, total;
};

// Turns a row of scores into exp(score * scale + mask - the largest of those). The mask may be null.
CE_INLINE Found exponentiate_row(float* scores, const float* mask, long keys, float scale) {
  const Vec hidden = splat(-infinity);
  Vec most = hidden, sum{};
  for (long key = 0; key < keys; key += lanes) {
    Vec x = load(scores + key) * scale;
    if (mask) x += load(mask + key);
    store(scores + key, x = lane_numbers() < int(min(lanes, keys - key)) ? x : hidden);
    most = larger(x, most);
  }
  most = across_lanes(most, [](Vec a, Vec b) { return larger(a, b); });
  const Vec subtracted = most == hidden ? Vec{} : most;
  for (long key = 0; key < keys; key += lanes) {
    const Vec x = weight_of(load(scores + key) - subtracted);
    store(scores + key, x);
    sum += x;
  }
  return {most[0], sum_of_lanes(sum)};
}

// A task is a few queries that share a key head, against one piece of the keys. Long rows of keys are cut into pieces,
// so that a few heads give work to many threads. The shape alone fixes them.
template <Element element>
struct ThinAttention : AttentionArguments {
  static constexpr long longest_piece = 256;
  long used = min(keys, value_rows), pieces = max(1, ceil_div(used, longest_piece));
  long shared_rows = heads / key_heads * queries, groups = ceil_div(shared_rows, dotted_rows);
  long key_stride = round_up(key_size, lanes), value_stride = round_up(value_size, lanes);
  long result_floats = dotted_rows * value_stride + 16;  // a row of sums for each query, and then each one's Found

  struct Group {
    long batch, key_head;
    Range rows;  // they count the queries of all heads, head by head
  };

  CE_INLINE long scratch_floats() const {
    return dotted_rows * (key_stride + longest_piece + value_stride) + longest_piece + result_floats;
  }

  CE_INLINE Group group_at(long number) const {
    const long key_head = number / groups % key_heads, first = key_head * shared_rows;
    const Range rows = share(shared_rows, number % groups, groups);
    return {number / groups / key_heads, key_head, {first + rows.begin, first + rows.end}};
  }

  CE_INLINE TypedMatrix row_of(const Heads& tensor, const Group& group, long r) const {
    return tensor.of(group.batch, (group.rows.begin + r) / queries).from((group.rows.begin + r) % queries, 0);
  }

  CE_INLINE Found* found_in(float* result) const { return (Found*)(result + dotted_rows * value_stride); }

  CE_INLINE void attend(const Group& group, long piece, float* result, float* scratch) const {
    const Range own = share(used, piece, pieces, lanes);
    const long count = group.rows.size(), length = own.size(), stride = round_up(length, lanes);
    float *const widened = scratch, *const scores = widened + count * key_stride;
    float *const sums = scores + count * stride, *const added = sums + count * value_stride;
    clear(scores, added - scores), clear(result, count * value_stride);
    for (long r = 0; r < count; ++r) row_of(query, group, r).widen(widened + r * key_stride, 0, 1, key_size);
    const TypedMatrix some_keys = key.of(group.batch, group.key_head).from(own.begin, 0).transposed();
    dot_all_widened<element>(scores, stride, {widened, key_stride, 1}, count, some_keys, key_size, length);
    for (long r = 0; r < count; ++r) {
      if (mask.data) row_of(mask, group, r).from(0, own.begin).widen(added, 0, 1, length);
      found_in(result)[r] = exponentiate_row(scores + r * stride, mask.data ? added : nullptr, length, scale());
    }
    for (long k = 0; k < length; k += most_added_terms) {
      const TypedMatrix values = value.of(group.batch, group.key_head).from(own.begin + k, 0);
      const long terms = min(most_added_terms, length - k);
      add_widened_rows<element>(sums, value_stride, {scores + k, stride, 1}, count, values, terms, value_size);
      carry_over(result, sums, count * value_stride);
    }
  }

  // Joins the results of all pieces, in the first.
  __attribute__((noinline)) void finish(const Group& group, float* results) const {
    float* const end = results + pieces * result_floats;
    for (long r = 0; r < group.rows.size(); ++r) {
      float largest = -infinity, total = 0, *const sums = results + r * value_stride;
      for (float* result = results; result < end; result += result_floats)
        largest = found_in(result)[r].largest > largest ? found_in(result)[r].largest : largest;
      largest = largest == -infinity ? 0 : largest;
      for (float* result = results; result < end; result += result_floats) {
        const Vec factor = weight_of(splat(found_in(result)[r].largest - largest));
        total += factor[0] * found_in(result)[r].total;
        for (long i = 0; i < value_size; i += lanes) {
          const Vec before = result == results ? Vec{} : load(sums + i);
          store(sums + i, multiply_add(load(result + r * value_stride + i), factor, before));
        }
      }
      total = total == 0 ? 1 : total;
      for (long i = 0; i < value_size; i += lanes) store(sums + i, load(sums + i) / total);
      row_of(output, group, r).set(sums, 0, 1, value_size);
      const long row = group.rows.begin + r;
      logsumexp(group.batch, row / queries, row % queries) = largest + __builtin_logf(total);
    }
  }
};

template <Element element>
CE_INLINE Status thin_attention(const void* arguments) {
  const AttentionArguments& given = *(const AttentionArguments*)arguments;
  if (given.batches == 0 || given.heads == 0) return done;
  const ThinAttention<element> of{given};
  const long groups = of.batches * of.key_heads * of.groups, pieces = of.pieces, size = of.result_floats;
  const Scratch shared(pieces > 1 ? groups * pieces * size : 0, Scratch::shared_slot);
  if (!shared.data()) return out_of_memory;
  const auto work = [&](int thread, int threads, float* scratch) {
    const Range tasks = share(groups * pieces, thread, threads);
    for (long task = tasks.begin; task < tasks.end; ++task) {
      const auto group = of.group_at(task / pieces);
      float* const result = pieces > 1 ? shared.data() + task * size : scratch;
      of.attend(group, task % pieces, result, scratch + size);
      if (pieces == 1) of.finish(group, result);
    }
  };
  if (const Status status = parallel_with_scratch(4 * of.work(), of.scratch_floats(), work)) return status;
  if (pieces == 1) return done;
  parallel(16.0 * groups * pieces * size > work_worth_threads, [&](int thread, int threads) {
    const Range own = share(groups, thread, threads);
    for (long group = own.begin; group < own.end; ++group)
      of.finish(of.group_at(group), shared.data() + group * pieces * size);
  });
  return done;
}

}  // namespace ce
