// The gradients of attention. The weights are computed again from the scores and the saved logsumexp.
// A thread takes whole key heads, so it alone adds to their gradients.
// Needs: heads.h

namespace ce {

struct AttentionGradientArguments {
  AttentionArguments forward;
  Heads output_gradient;
  Heads query_gradient, key_gradient, value_gradient;  // their rows are contiguous
};

constexpr long gradient_block = 64;  // queries; it is the length of the sums that give the keys' gradients

// scores -> weights, and the weights' gradients -> the scores' gradients, for one query.
CE_OUT_OF_LINE void softmax_gradient(const AttentionArguments& of, long batch, long head, long query, float* scores,
                                     float* gradients, long columns, const float* output_gradient) {
  const float* output = of.output.of(batch, head).from(query, 0).data;
  Vec products{};
  for (long i = 0; i < of.value_size; i += lanes) {
    const FirstLanes part(of.value_size - i);
    products = multiply_add(part.load(output + i), part.load(output_gradient + i), products);
  }
  const float mean = sum_of_lanes(products), logsumexp = *of.logsumexp.of(batch, head).from(query, 0).data;
  const float* mask = mask_row(of, batch, head, query);
  const long seen = of.keys_seen_by(query);
  const Vec scale = splat(of.scale());
  long key = 0;
  for (; key < seen; key += lanes) {
    const Vec weight = exp(masked_scores(scores, mask, key, seen, scale) - logsumexp);
    store(scores + key, weight);
    store(gradients + key, weight * (load(gradients + key) - mean) * scale);
  }
  for (; key < columns; key += lanes) store(scores + key, Vec{}), store(gradients + key, Vec{});
}

CE_INLINE void clear(Matrix matrix, long rows, long columns) {
  for (long row = 0; row < rows; ++row) clear((float*)matrix.from(row, 0).data, columns);
}

}  // namespace ce

extern "C" int ce_attention_backward(const ce::AttentionGradientArguments* arguments) {
  using namespace ce;
  const AttentionArguments& of = arguments->forward;
  const long stride = score_stride(of.keys), sharing = of.heads / of.key_heads;
  const long key_width = round_up(of.key_size, 16), value_width = round_up(of.value_size, 16);
  const long floats = of.longest() + stride * (2 * key_width + value_width) +
                      gradient_block * (2 * stride + key_width + 2 * value_width);
  return parallel_with_scratch(of.work(), floats, [&](int thread, int threads, float* scratch) {
    int* const offsets = (int*)scratch;
    const Panels keys_across{scratch + of.longest(), of.key_size, of.keys};
    const Panels values_across{keys_across.data + keys_across.floats(), of.value_size, of.keys};
    const Panels keys{values_across.data + values_across.floats(), of.keys, of.key_size};
    float *const scores = keys.data + keys.floats(), *const gradients = scores + gradient_block * stride;
    float* const incoming = gradients + gradient_block * stride;
    float* const packed = incoming + gradient_block * value_width;
    const Matrix weights{scores, stride, 1}, score_gradient{gradients, stride, 1};
    const Matrix output_gradient{incoming, value_width, 1};

    const Range tasks = share(of.batches * of.key_heads, thread, threads);
    for (long task = tasks.begin; task < tasks.end; ++task) {
      const long batch = task / of.key_heads, key_head = task % of.key_heads;
      keys_across.fill(of.key.of(batch, key_head).transposed());
      values_across.fill(of.value.of(batch, key_head).transposed());
      keys.fill(of.key.of(batch, key_head));
      const Matrix key_gradient = arguments->key_gradient.of(batch, key_head);
      const Matrix value_gradient = arguments->value_gradient.of(batch, key_head);
      clear(key_gradient, of.keys, of.key_size);
      clear(value_gradient, of.keys, of.value_size);

      for (long head = key_head * sharing; head < (key_head + 1) * sharing; ++head) {
        for (long first = 0; first < of.queries; first += gradient_block) {
          const long rows = min(gradient_block, of.queries - first), seen = of.keys_seen_by(first + rows - 1);
          const Matrix query = of.query.of(batch, head).from(first, 0);
          pack(incoming, value_width, arguments->output_gradient.of(batch, head).from(first, 0), rows, of.value_size);
          multiply(weights, query, keys_across, rows, of.key_size, seen, false, nullptr, offsets);
          multiply(score_gradient, output_gradient, values_across, rows, of.value_size, seen, false, nullptr, offsets);
          for (long r = 0; r < rows; ++r)
            softmax_gradient(of, batch, head, first + r, scores + r * stride, gradients + r * stride, seen,
                             incoming + r * value_width);
          const Matrix query_gradient = arguments->query_gradient.of(batch, head).from(first, 0);
          multiply(query_gradient, score_gradient, keys, rows, seen, of.key_size, false, nullptr, offsets);

          const Panels queries{packed, rows, of.key_size}, outputs{packed, rows, of.value_size};
          queries.fill(query);
          multiply(key_gradient, score_gradient.transposed(), queries, seen, rows, of.key_size, true, nullptr, offsets);
          outputs.fill(output_gradient);
          multiply(value_gradient, weights.transposed(), outputs, seen, rows, of.value_size, true, nullptr, offsets);
        }
      }
    }
  });
}
