// The gradients of attention. The weights are computed again from the scores and the saved logsumexp.
// A thread takes a whole key head, so it alone adds to that head's gradients. Where that would leave threads idle, they
// split the head's queries, and their sums are added at the end.
// Needs: scores.h

namespace ce {

struct AttentionGradientArguments : AttentionArguments {
  Heads output_gradient;  // of any strides
  Heads query_gradient, key_gradient, value_gradient;

  // The queries of a block are the terms of the sums that give the keys' gradients.
  static constexpr long most_queries = 64;
  CE_INLINE long blocks_in_a_head() const { return ceil_div(queries, most_queries); }
  CE_INLINE long blocks_for_a_key_head() const { return heads / key_heads * blocks_in_a_head(); }
};

// The sums for one key head.
struct KeyGradients {
  Matrix of_keys, of_values;

  CE_INLINE KeyGradients(const AttentionArguments& of, Parts& parts)
      : of_keys(parts.take(max(of.keys, of.value_rows), padded_stride(of.key_size))),
        of_values(parts.take(max(of.keys, of.value_rows), padded_stride(of.value_size))) {}

  CE_OUT_OF_LINE void store(const AttentionGradientArguments& of, long task, float* sums) {
    Parts parts{sums};
    const KeyGradients own(of, parts);
    const long batch = task / of.key_heads, head = task % of.key_heads;
    of.key_gradient.of(batch, head).set(own.of_keys.data, own.of_keys.row_stride, of.keys, of.key_size);
    of.value_gradient.of(batch, head).set(own.of_values.data, own.of_values.row_stride, of.value_rows, of.value_size);
  }
};

class AttentionGradient {
 public:
  CE_INLINE AttentionGradient(const AttentionGradientArguments& of, float* memory) : of(of), parts{memory} {}
  CE_INLINE long floats() const { return parts.floats; }

  // For every `step`-th block of queries from `first`.
  CE_INLINE void add_up(long task, long first, long step, float* sums) const {
    const long batch = task / of.key_heads, key_head = task % of.key_heads;
    Parts of_sums{sums};
    const KeyGradients totals(of, of_sums);
    clear(sums, of_sums.floats);
    clear(row_of(keys, 0), scaled.data - keys.data);  // their padding is multiplied too, and a denormal would be slow
    of.key.of(batch, key_head).widen(row_of(keys, 0), keys.row_stride, used, of.key_size);
    of.value.of(batch, key_head).widen(row_of(values, 0), values.row_stride, used, of.value_size);
    for (long block = first, blocks = of.blocks_in_a_head(); block < of.blocks_for_a_key_head(); block += step) {
      const long head = key_head * (of.heads / of.key_heads) + block / blocks;
      add_block(batch, head, share(of.queries, block % blocks, blocks, panel_columns), totals);
    }
  }

 private:
  static constexpr long most_queries = AttentionGradientArguments::most_queries, stride = most_queries + 16;

  CE_INLINE void add_block(long batch, long head, Range queries, const KeyGradients& totals) const {
    const long count = queries.size(), seen = of.keys_seen_by(queries.end - 1);
    alignas(64) float logsumexps[most_queries] = {}, means[most_queries] = {};
    stage(batch, head, queries, logsumexps, means);
    if (seen == 0) clear(row_of(query_sums, 0), of.key_size * stride);
    const long block = round_up(even_block(seen, most_keys), tile_rows);
    for (long key = 0; key < seen; key += block) {
      const long rows = min(block, seen - key);
      find_scores(of, batch, head, queries, {key, key + rows}, weights, keys.from(key, 0), scaled_columns, spare);
      multiply_padded<true>(slopes, values.from(key, 0), incoming_columns, rows, of.value_size, count, nullptr);
      for (long i = 0; i < count; i += lanes) {
        const Vec logsumexp = load(logsumexps + i), mean = load(means + i);
        for (long row = 0; row < rows; ++row) {
          float *const score = row_of(weights, row) + i, *const slope = row_of(slopes, row) + i;
          const Vec weight = weight_of(load(score) - logsumexp);
          store(score, weight);
          store(slope, weight * (load(slope) - mean));
        }
      }
      // A tile may end on keys that these queries do not see.
      const long padding = (round_up(rows, tile_rows) - rows) * stride;
      clear(row_of(weights, rows), padding), clear(row_of(slopes, rows), padding);
      multiply_padded<true>(totals.of_values.from(key, 0), weights, incoming, rows, count, of.value_size, ones.values);
      multiply_padded<true>(totals.of_keys.from(key, 0), slopes, scaled, rows, count, of.key_size, ones.values);
      multiply_padded<false>(query_sums, keys.from(key, 0).transposed(), slopes, of.key_size, rows, count,
                             key ? ones.values : nullptr);
    }
    scale_columns(query_sums, of.key_size, count, nullptr, of.scale());
    store_transposed(of.query_gradient.of(batch, head).from(queries.begin, 0), query_sums, count, of.key_size, spare);
  }

  // `means` are those of the weights' gradients, under the weights.
  CE_INLINE void stage(long batch, long head, Range queries, float* logsumexps, float* means) const {
    const long count = queries.size();
    of.query.of(batch, head).from(queries.begin, 0).widen(row_of(scaled, 0), scaled.row_stride, count, of.key_size);
    scale_columns(scaled, count, of.key_size, nullptr, of.scale());
    pack(row_of(scaled_columns, 0), stride, scaled.transposed(), of.key_size, count);
    const TypedMatrix given = of.output_gradient.of(batch, head).from(queries.begin, 0);
    given.widen(row_of(incoming, 0), incoming.row_stride, count, of.value_size);
    pack(row_of(incoming_columns, 0), stride, incoming.transposed(), of.value_size, count);
    for (long i = 0; i < count; ++i) {
      of.output.of(batch, head).from(queries.begin + i, 0).widen(row_of(spare, 0), 0, 1, of.value_size);
      Vec products{};
      for (long k = 0; k < of.value_size; k += lanes)
        products = multiply_add(load(spare.data + k), load(row_of(incoming, i) + k), products);
      means[i] = sum_of_lanes(products);
      logsumexps[i] = of.logsumexp(batch, head, queries.begin + i);
    }
  }

  const AttentionGradientArguments& of;
  Parts parts;
  const long used = min(of.keys, of.value_rows);
  const Matrix keys = parts.take(used + 1, padded_stride(of.key_size));  // a tile may run past its last row
  const Matrix values = parts.take(used, padded_stride(of.value_size));
  const Matrix scaled = parts.take(most_queries, keys.row_stride), scaled_columns = parts.take(of.key_size, stride);
  const Matrix incoming = parts.take(most_queries, values.row_stride);
  const Matrix incoming_columns = parts.take(of.value_size, stride), query_sums = parts.take(of.key_size, stride);
  const Matrix weights = parts.take(most_keys, stride), slopes = parts.take(most_keys, stride);
  const Matrix spare = parts.take(lanes, padded_stride(max(most_keys, max(of.key_size, of.value_size))));
};

}  // namespace ce

extern "C" int ce_attention_backward(const ce::AttentionGradientArguments* arguments) {
  using namespace ce;
  const AttentionGradientArguments& of = *arguments;
  const long key_heads = of.batches * of.key_heads, threads = of.work() > work_worth_threads ? max_threads() : 1;
  if (key_heads == 0) return done;
  const long wanted = key_heads % threads == 0 ? 1 : min(threads, ceil_div(4 * threads, key_heads));
  const long shares = max(1, min(wanted, of.blocks_for_a_key_head()));
  Parts measured{nullptr};
  KeyGradients(of, measured);
  const long size = measured.floats, own = AttentionGradient(of, nullptr).floats();
  const Scratch shared(shares > 1 ? key_heads * shares * size : 0, Scratch::shared_slot);
  if (!shared.data()) return out_of_memory;

  Tasks tasks(key_heads * shares, threads);
  const long floats = own + (shares > 1 ? 0 : size);
  const Status status = parallel_with_scratch(of.work(), floats, [&](int thread, int threads, float* scratch) {
    const AttentionGradient gradient(of, scratch);
    for (Tasks::Worker worker{tasks, thread, threads}; worker.next();) {
      float* const sums = shares > 1 ? shared.data() + worker.task * size : scratch + own;
      gradient.add_up(worker.task / shares, worker.task % shares, shares, sums);
      if (shares == 1) KeyGradients::store(of, worker.task, sums);
    }
  });
  if (status != done || shares == 1) return status;
  parallel(true, [&](int thread, int threads) {
    for (long task = thread; task < key_heads; task += threads) {
      float* const sums = shared.data() + task * shares * size;
      for (long other = 1; other < shares; ++other) carry_over(sums, sums + other * size, size);
      KeyGradients::store(of, task, sums);
    }
  });
  return done;
}
