// softmax(query . key^T * scale + mask) . value. A block of queries meets one block of keys after another, and what it
// has summed is rescaled whenever a larger score turns up. A query that sees no key gives zeros, as in eager.
// Needs: scores.h

namespace ce {

constexpr long most_queries = 256, fewest_shared_queries = 64;  // that share one copy of a block of keys

class Attention {
 public:
  struct Task {
    long batch, head, key_head;
    Range queries;
  };

  CE_INLINE Attention(const AttentionArguments& of, long query_block, float* memory)
      : of(of), parts{memory}, strips(parts.take(ceil_div(query_block, panel_columns) * strip_rows, panel_columns)) {}

  CE_INLINE long floats() const { return parts.floats; }

  // The padding of the blocks is multiplied too, and a denormal left there would be slow.
  CE_INLINE void clear_blocks() const { clear(row_of(keys, 0), scores.data - keys.data); }

  // Heads often lie interleaved, in rows too short for the CPU to fetch ahead by itself. So `next` is fetched here.
  CE_INLINE void attend(const Task& task, const Task& next) const {
    const auto [batch, head, key_head, queries] = task;
    const long seen = of.keys_seen_by(queries.end - 1), steps = ceil_div(queries.size(), panel_columns);
    const long block = round_up(even_block(seen, most_keys), tile_rows), blocks = ceil_div(seen, max(1, block));
    const TypedMatrix next_queries = of.query.of(next.batch, next.head).from(next.queries.begin, 0);
    const TypedMatrix output = of.output.of(batch, head).from(queries.begin, 0);
    Lookahead ahead[4] = {next_queries.lookahead(next.queries.size(), of.key_size, steps * blocks),
                          output.lookahead(queries.size(), of.value_size, steps * blocks)};
    for (long first = queries.begin; first < queries.end; first += panel_columns)
      start(strip_at(queries, first), batch, head);
    for (long key = 0; key < seen; key += block) {
      const long count = min(block, seen - key), later = key + block < seen ? key + block : 0;
      of.key.of(batch, key_head).from(key, 0).widen(row_of(keys, 0), keys.row_stride, count, of.key_size);
      of.value.of(batch, key_head).from(key, 0).widen(row_of(values, 0), values.row_stride, count, of.value_size);
      const Task& reader = later ? task : next;
      ahead[2] = of.key.of(reader.batch, reader.key_head).from(later, 0).lookahead(block, of.key_size, steps);
      ahead[3] = of.value.of(reader.batch, reader.key_head).from(later, 0).lookahead(block, of.value_size, steps);
      for (long first = queries.begin; first < queries.end; first += panel_columns) {
        for (Lookahead& each : ahead) each.step();
        const Strip strip = strip_at(queries, first);
        const Range own{key, min(key + count, of.keys_seen_by(strip.queries.end - 1))};
        if (own.size() > 0) add(strip, batch, head, own);
      }
    }
    for (long first = queries.begin; first < queries.end; first += panel_columns)
      finish(strip_at(queries, first), batch, head);
  }

 private:
  // A panel of queries, each in a column.
  struct Strip {
    Range queries;
    float *largest, *total;
    Matrix scaled, sums;
  };

  CE_INLINE Strip strip_at(Range block, long first) const {
    const Matrix own = strips.from((first - block.begin) / panel_columns * strip_rows, 0);
    const Range queries{first, min(first + panel_columns, block.end)};
    return {queries, row_of(own, 0), row_of(own, 1), own.from(2, 0), own.from(2 + of.key_size, 0)};
  }

  CE_INLINE void start(const Strip& strip, long batch, long head) const {
    const long count = strip.queries.size();
    widen_transposed(strip.scaled, of.query.of(batch, head).from(strip.queries.begin, 0), count, of.key_size, spare);
    scale_columns(strip.scaled, of.key_size, count, nullptr, of.scale());
    for (long i = 0; i < count; i += lanes) store(strip.largest + i, splat(-infinity)), store(strip.total + i, Vec{});
    if (of.keys_seen_by(0) == 0) clear(row_of(strip.sums, 0), of.value_size * panel_columns);
  }

  CE_INLINE void add(const Strip& strip, long batch, long head, Range own) const {
    const long count = own.size();
    find_scores(of, batch, head, strip.queries, own, scores, keys, strip.scaled, spare);
    alignas(64) float kept[panel_columns];
    for (long i = 0; i < strip.queries.size(); i += lanes) {
      float *const first = row_of(scores, 0) + i, *const end = first + count * panel_columns;
      const Vec before = load(strip.largest + i);
      Vec largest = larger(load(end - panel_columns), before);
      for (const float* at = first; at + panel_columns < end; at += 2 * panel_columns)
        largest = larger(larger(load(at), load(at + panel_columns)), largest);
      store(strip.largest + i, largest);
      largest = largest == -infinity ? Vec{} : largest;
      Vec total{};
      for (float* at = first; at < end; at += panel_columns) {
        const Vec weight = weight_of(load(at) - largest);
        store(at, weight);
        total += weight;
      }
      store(kept + i, weight_of(before - largest));
      store(strip.total + i, multiply_add(load(strip.total + i), load(kept + i), total));
    }
    multiply_padded<false>(strip.sums, values.transposed(), scores, of.value_size, count, strip.queries.size(),
                           own.begin ? kept : nullptr);
  }

  CE_INLINE void finish(const Strip& strip, long batch, long head) const {
    const long count = strip.queries.size();
    for (long i = 0; i < count; ++i) {
      const bool is_blind = strip.total[i] == 0;
      of.logsumexp(batch, head, strip.queries.begin + i) =
          is_blind ? 0 : strip.largest[i] + __builtin_logf(strip.total[i]);
      strip.total[i] = is_blind ? 1 : 1 / strip.total[i];
    }
    scale_columns(strip.sums, of.value_size, count, strip.total);
    store_transposed(of.output.of(batch, head).from(strip.queries.begin, 0), strip.sums, count, of.value_size, spare);
  }

  const AttentionArguments& of;
  Parts parts;
  const long strip_rows = 2 + of.key_size + round_up(of.value_size, tile_rows);
  const Matrix strips;
  const Matrix keys = parts.take(most_keys, padded_stride(of.key_size));
  const Matrix values = parts.take(most_keys + 1, padded_stride(of.value_size));  // a tile may run past its last row
  const Matrix scores = parts.take(most_keys, panel_columns);
  const Matrix spare = parts.take(lanes, padded_stride(max(most_keys, max(of.key_size, of.value_size))));
};

}  // namespace ce

extern "C" int ce_attention(const ce::AttentionArguments* arguments) {
  using namespace ce;
  const AttentionArguments& of = *arguments;
  const long heads = of.batches * of.heads, threads = max_threads();
  if (heads == 0 || of.queries == 0) return done;
  const long for_balance = min(ceil_div(4 * threads, heads), ceil_div(of.queries, fewest_shared_queries));
  const long blocks = max(ceil_div(of.queries, most_queries), for_balance);
  const long longest = ceil_div(ceil_div(of.queries, panel_columns), blocks) * panel_columns;
  // Early and late blocks take turns, so that a share of a causal head is as much work as any other.
  const auto task_at = [&](long number) -> Attention::Task {
    const long head = number / blocks % of.heads, turn = number % blocks;
    const Range queries = share(of.queries, turn % 2 ? turn / 2 : blocks - 1 - turn / 2, blocks, panel_columns);
    return {number / blocks / of.heads, head, head / (of.heads / of.key_heads), queries};
  };
  Tasks tasks(heads * blocks, threads);
  const long floats = Attention(of, longest, nullptr).floats();
  return parallel_with_scratch(of.work(), floats, [&](int thread, int threads, float* scratch) {
    const Attention attention(of, longest, scratch);
    attention.clear_blocks();
    for (Tasks::Worker worker{tasks, thread, threads}; worker.next();)
      attention.attend(task_at(worker.task), task_at(min(worker.task + 1, worker.end - 1)));
  });
}
