// What happens to a finished sum on its way to memory: activation(sum * scale + shift + residual).
// That covers a bias, batch norm in evaluation, a skip connection and an activation, at no extra pass over the result.
// Needs: simd.h elementary.h

namespace ce {

// A clamp is done in registers. These are done on what was just stored, while it is in the first-level cache.
enum Activation : long { no_activation, silu, hardswish, gelu, leaky_relu };

struct Epilogue {
  const float* scale = nullptr;  // one for each column
  const float* shift = nullptr;
  long residual = 0;  // how many bytes the residual lies from the output, whose strides it has; 0 for none
  long ahead = 0;     // how many floats further on the output will soon be written
  float low = -__builtin_inff(), high = __builtin_inff();
  Activation activation = no_activation;
  float slope = 0;

  CE_INLINE void activate(float* output, long rows, long stride, long columns) const {
    for (long row = 0; activation && row < rows; ++row) activate_row(output + row * stride, columns);
  }

 private:
  __attribute__((noinline)) void activate_row(float* output, long count) const {
    const Activation kind = activation;
    for (; count > 0; count -= lanes, output += lanes) {
      const FirstLanes part(count);
      Vec x = part.load(output);
      if (kind == silu) x = x / (1 + exp(-x));
      else if (kind == gelu) x = x * 0.5f * (1 + erf(x * 0.70710678f));
      else if (kind == hardswish) x = x * (x < -3 ? Vec{} : x > 3 ? splat(6) : x + 3) / 6;
      else x = x > 0 ? x : x * slope;
      part.store(output, x);
    }
  }
};

CE_INLINE Vec clamped(Vec x, Vec low, Vec high) { return smaller(high, larger(low, x)); }  // a NaN stays

// The epilogue of one vector of columns, with its constants in registers.
class ColumnEpilogue {
 public:
  CE_INLINE ColumnEpilogue(const Epilogue& of, long column, FirstLanes part)
      : part(part),
        residual(of.residual),
        ahead(of.ahead),
        scale(of.scale ? part.load(of.scale + column) : splat(1)),
        shift(of.shift ? part.load(of.shift + column) : Vec{}),
        low(splat(of.low)),
        high(splat(of.high)) {}

  CE_INLINE void store(float* to, Vec sum) const {
    Vec x = multiply_add(sum, scale, shift);
    __builtin_prefetch(to + ahead);  // doubles the speed of a product that is bound by its stores
    const float* added = (const float*)((const char*)to + residual);
    if (residual) x += part.load(added), __builtin_prefetch(added + ahead);
    part.store(to, clamped(x, low, high));
  }

 private:
  FirstLanes part;
  long residual, ahead;
  Vec scale, shift, low, high;
};

// The epilogue as a routine's caller gives it. Any pointer may be null.
struct EpilogueArguments {
  const float *bias, *mean, *variance, *gamma, *beta;
  double epsilon;
  const float* residual;
  double low, high;
  Activation activation;
  double slope;

  // `memory` has room for two floats a column.
  __attribute__((noinline)) Epilogue prepare(const float* output, long columns, long ahead, float* memory) const {
    const long apart = residual ? (const char*)residual - (const char*)output : 0;
    Epilogue epilogue{nullptr, bias, apart, ahead, float(low), float(high), activation, float(slope)};
    if (!mean) return epilogue;
    float *scale = memory, *shift = memory + columns;
    for (long column = 0; column < columns; ++column) {
      scale[column] = (gamma ? gamma[column] : 1) / __builtin_sqrtf(variance[column] + float(epsilon));
      shift[column] = ((bias ? bias[column] : 0) - mean[column]) * scale[column] + (beta ? beta[column] : 0);
    }
    epilogue.scale = scale;
    epilogue.shift = shift;
    return epilogue;
  }
};

}  // namespace ce
