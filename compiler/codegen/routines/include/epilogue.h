// What happens to a finished sum on its way to memory: clamp(sum * scale + shift + residual).
// That covers a bias, batch norm in evaluation, a skip connection and relu, at no extra pass over the result.
// Needs: simd.h

namespace ce {

struct Epilogue {
  const float* scale = nullptr;  // one for each column
  const float* shift = nullptr;
  long residual = 0;  // how many floats the residual lies from the output, whose strides it has; 0 for none
  long ahead = 0;     // how many floats further on the output will soon be written
  float low = -__builtin_inff(), high = __builtin_inff();
};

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
    if (residual) x += part.load(to + residual), __builtin_prefetch(to + residual + ahead);
    x = low > x ? low : x;  // in this order a NaN stays
    part.store(to, high < x ? high : x);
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

  // `memory` has room for two floats a column.
  __attribute__((noinline)) Epilogue prepare(const float* output, long columns, long ahead, float* memory) const {
    Epilogue epilogue{nullptr, bias, residual ? residual - output : 0, ahead, float(low), float(high)};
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
