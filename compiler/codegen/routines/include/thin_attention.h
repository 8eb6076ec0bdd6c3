// Attention of one or two queries, as in decoding, in float32 or half precision. Keys and values are read where they
// lie, once for several of the heads that share them. A query that sees no key gives zeros, as in eager.
// Needs: thin.h heads.h

namespace ce {

struct Exponentiated {
  float largest, sum;
};

// Turns a row of scores into exp(score * scale + mask - the largest of those). The mask may be null.
CE_INLINE Exponentiated exponentiate_row(float* scores, const float* mask, long keys, float scale) {
  const Vec hidden = splat(-infinity);
  Vec most = hidden, sum{};
  for (long key = 0; key < keys; key += lanes) {
    Vec x = load(scores + key) * scale;
    if (mask) x += load(mask + key);
    store(scores + key, x = lane_numbers() < int(min(lanes, keys - key)) ? x : hidden);
    most = larger(x, most);
  }
  most = across_lanes(most, [](Vec a, Vec b) { return larger(a, b); });
  most = most == hidden ? Vec{} : most;
  for (long key = 0; key < keys; key += lanes) {
    const Vec x = weight_of(load(scores + key) - most);
    store(scores + key, x);
    sum += x;
  }
  const float total = sum_of_lanes(sum);
  return {most[0], total == 0 ? 1 : total};
}

struct ThinAttention : AttentionArguments {
  long key_stride = round_up(key_size, lanes), value_stride = round_up(value_size, lanes);
  long score_stride = round_up(keys, lanes);
  ThinProduct dot = thin_product_for<float32>(key.element, true), add = thin_product_for<float32>(value.element, false);

  CE_INLINE long scratch_floats() const {
    return dotted_rows * (key_stride + score_stride + 2 * value_stride) + score_stride;
  }

  // Rows count the queries of all heads, head by head. These share a key head.
  CE_INLINE void attend(long batch, long key_head, Range rows, float* scratch) const {
    const long count = rows.size();
    float *const widened = scratch, *const scores = widened + count * key_stride;
    float *const sums = scores + count * score_stride, *const totals = sums + count * value_stride;
    float* const added = totals + count * value_stride;
    const auto row_of = [&](const Heads& tensor, long r) {
      return tensor.of(batch, (rows.begin + r) / queries).from((rows.begin + r) % queries, 0);
    };
    clear(scores, added - scores);
    for (long r = 0; r < count; ++r) row_of(query, r).widen(widened + r * key_stride, 0, 1, key_size);
    const TypedMatrix all_keys = key.of(batch, key_head).transposed(), values = value.of(batch, key_head);
    dot(scores, score_stride, {widened, key_stride, 1}, count, all_keys, key_size, keys);

    Exponentiated found[dotted_rows];
    for (long r = 0; r < count; ++r) {
      if (mask.data) row_of(mask, r).widen(added, 0, 1, keys);
      found[r] = exponentiate_row(scores + r * score_stride, mask.data ? added : nullptr, keys, scale());
    }

    for (long k = 0; k < keys; k += most_added_terms) {
      const long terms = min(most_added_terms, keys - k);
      add(sums, value_stride, {scores + k, score_stride, 1}, count, values.from(k, 0), terms, value_size);
      carry_over(totals, sums, count * value_stride);
    }
    for (long r = 0; r < count; ++r) {
      float* const total = totals + r * value_stride;
      for (long i = 0; i < value_size; i += lanes) store(total + i, load(total + i) / found[r].sum);
      row_of(output, r).set(total, 0, 1, value_size);
      const long row = rows.begin + r;
      logsumexp(batch, row / queries, row % queries) = found[r].largest + __builtin_logf(found[r].sum);
    }
  }
};

}  // namespace ce

extern "C" int ce_thin_attention(const ce::AttentionArguments* arguments) {
  using namespace ce;
  ThinAttention of{*arguments};
  of.keys = min(of.keys, of.value_rows);
  if (of.batches == 0 || of.heads == 0) return done;
  const long shared_rows = of.heads / of.key_heads * of.queries, groups = ceil_div(shared_rows, dotted_rows);
  return parallel_with_scratch(4 * of.work(), of.scratch_floats(), [&](int thread, int threads, float* scratch) {
    const Range tasks = share(of.batches * of.key_heads * groups, thread, threads);
    for (long task = tasks.begin; task < tasks.end; ++task) {
      const long key_head = task / groups % of.key_heads, first = key_head * shared_rows;
      const Range rows = share(shared_rows, task % groups, groups);
      of.attend(task / groups / of.key_heads, key_head, {first + rows.begin, first + rows.end}, scratch);
    }
  });
}
