// What the attention routines share: their operands, in float32 or half precision, and the exponential.
// Needs: elements.h

namespace ce {

constexpr float infinity = __builtin_inff();

// The rows of a head are contiguous.
struct Heads {
  char* data;
  long batch_stride, head_stride, row_stride, column_stride;
  Element element;
  CE_INLINE TypedMatrix of(long batch, long head) const {
    return {data + (batch * batch_stride + head * head_stride) * bytes_in(element), row_stride, column_stride, element};
  }
};

struct AttentionArguments {
  long batches, heads, key_heads;  // several heads may share their keys and values
  long queries, keys, key_size, value_size;
  long value_rows;  // eager does not check that it equals `keys`, and ignores the keys beyond it
  Heads query, key, value, output;
  float* logsumexps;  // of each query's scores
  long logsumexp_strides[3];
  Heads mask;          // to add to the scores; its data may be null
  long causal;         // whether query i sees only the keys up to i
  double given_scale;  // NaN for the usual one

  CE_INLINE float scale() const { return given_scale == given_scale ? given_scale : 1 / __builtin_sqrt(key_size); }
  CE_INLINE long keys_seen_by(long query) const { return min(min(keys, value_rows), causal ? query + 1 : keys); }
  CE_INLINE double work() const { return double(batches * heads * queries) * keys * (key_size + value_size); }
  CE_INLINE float& logsumexp(long batch, long head, long query) const {
    return logsumexps[batch * logsumexp_strides[0] + head * logsumexp_strides[1] + query * logsumexp_strides[2]];
  }
};

// exp of a score less the largest one. It is 0 where it would be denormal, and NaN stays.
CE_INLINE Vec weight_of(Vec x) {
  constexpr float log2e = 1.44269504f, rounder = 0x1.8p23f + 127;  // which leaves the exponent's field in the last bits
  x = larger(splat(-88), x);
  const Vec rounded = multiply_add(x, splat(log2e), splat(rounder));
  const Vec fraction = multiply_add(x, splat(log2e), rounder - rounded);
  constexpr float factors[] = {0.0013390809f, 0.009618506f, 0.0555036f, 0.24022648f, 0.6931472f, 1};
  Vec power = splat(1.5326471e-4f);
  CE_UNROLLED for (int i = 0; i < 6; ++i) power = multiply_add(power, fraction, splat(factors[i]));
  return power * (Vec)((Bits)rounded << 23);
}

}  // namespace ce
