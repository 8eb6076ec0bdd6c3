// softmax(query . key^T * scale + mask) . value, a block of queries at a time, so that the scores stay in the cache.
// A query that sees no key gives zeros, as in eager.
// Needs: heads.h

namespace ce {

constexpr long query_block = 4 * tile_rows;

// Turns each row into exp(score - its largest), up to `columns`, and gives the largest and the sum of each.
// The rows' maxima are all found first: each ends in a chain of shuffles that the next row's work can then hide.
CE_OUT_OF_LINE void exponentiate(const AttentionArguments& of, long batch, long head, Range queries, float* scores,
                                 long stride, long columns, float* largest, float* sums) {
  const Vec scale = splat(of.scale());
  const auto larger = [](Vec a, Vec b) { return a > b ? a : b; };
  for (long r = 0; r < queries.size(); ++r) {
    const long seen = of.keys_seen_by(queries.begin + r);
    const float* mask = mask_row(of, batch, head, queries.begin + r);
    Vec most = splat(-infinity);
    for (long key = 0; key < seen; key += lanes) {
      const Vec x = masked_scores(scores + r * stride, mask, key, seen, scale);
      store(scores + r * stride + key, x);
      most = larger(x, most);
    }
    most = across_lanes(most, larger);
    largest[r] = most[0] == -infinity ? 0 : most[0];
  }
  for (long r = 0; r < queries.size(); ++r) {
    const long seen = of.keys_seen_by(queries.begin + r);
    float* const row = scores + r * stride;
    const Vec most = splat(largest[r]);
    Vec sum{};
    long key = 0;
    for (; key < seen; key += lanes) {
      const Vec x = exp(load(row + key) - most);
      store(row + key, x);
      sum += x;
    }
    for (; key < columns; key += lanes) store(row + key, Vec{});
    sums[r] = sum_of_lanes(sum);
  }
}

}  // namespace ce

extern "C" int ce_attention(const ce::AttentionArguments* arguments) {
  using namespace ce;
  const AttentionArguments& of = *arguments;
  const Panels key_shape{nullptr, of.key_size, of.keys}, value_shape{nullptr, of.keys, of.value_size};
  const long stride = score_stride(of.keys), blocks = ceil_div(of.queries, query_block);
  const long floats = of.longest() + key_shape.floats() + value_shape.floats() + query_block * stride;
  Tasks tasks(of.batches * of.heads * blocks, max_threads());
  return parallel_with_scratch(of.work(), floats, [&](int thread, int threads, float* scratch) {
    const Panels keys{scratch + of.longest(), of.key_size, of.keys};
    const Panels values{keys.data + keys.floats(), of.keys, of.value_size};
    const Matrix scores{values.data + values.floats(), stride, 1};
    const long sharing = of.heads / of.key_heads;
    long packed = -1;  // which keys and values the scratch memory holds
    for (Tasks::Worker worker{tasks, thread, threads}; worker.next();) {
      const long task = worker.task, batch = task / blocks / of.heads, head = task / blocks % of.heads;
      if (packed != task / (blocks * sharing)) {
        packed = task / (blocks * sharing);
        keys.fill(of.key.of(batch, head / sharing).transposed());
        values.fill(of.value.of(batch, head / sharing));
      }
      // Early and late blocks take turns, so that a share of a causal head is as much work as any other.
      const long turn = task % blocks, block = turn % 2 ? blocks - 1 - turn / 2 : turn / 2;
      const Range queries{block * query_block, min((block + 1) * query_block, of.queries)};
      const long rows = queries.size(), seen = of.keys_seen_by(queries.end - 1);
      float largest[query_block], sums[query_block];
      multiply(scores, of.query.of(batch, head).from(queries.begin, 0), keys, rows, of.key_size, seen, false, nullptr,
               (int*)scratch);
      exponentiate(of, batch, head, queries, (float*)scores.data, stride, seen, largest, sums);
      for (long r = 0; r < rows; ++r) {
        if (sums[r] == 0) sums[r] = 1;
        if (of.logsumexp.data)
          *(float*)of.logsumexp.of(batch, head).from(queries.begin + r, 0).data = largest[r] + __builtin_logf(sums[r]);
        sums[r] = 1 / sums[r];
      }
      multiply(of.output.of(batch, head).from(queries.begin, 0), scores, values, rows, seen, of.value_size, false, sums,
               (int*)scratch);
    }
  });
}
