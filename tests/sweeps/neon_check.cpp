// Checks the vector math and the routines against libm and plain loops. neon_check.py puts their source before this.
#include <math.h>
#include <stdio.h>

#include <random>
#include <vector>

namespace {

using Floats = std::vector<float>;
std::mt19937 generator;
int failures = 0;

Floats random_floats(long count) {
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(generator);
  return values;
}

void report(const char* name, double error, double limit) {
  printf("%-12s %.3g%s\n", name, error, error <= limit ? "" : "  FAILED");
  failures += !(error <= limit);
}

void check_ulp(const char* name, ce::Vec (*ours)(ce::Vec), double (*exact)(double)) {
  double worst = 0;
  for (unsigned long bits = 0; bits < 1ul << 32; bits += 1 << 15) {
    const ce::Vec x = (ce::Vec)(ce::lane_numbers() * 4099 + int(bits)), got = ours(x);
    for (int lane = 0; lane < ce::lanes; ++lane) {
      const double want = exact(x[lane]), ulp = ldexp(1, ilogb(fmax(fabs(want), 0x1p-126)) - 23);
      if (got[lane] == float(want) || (isnan(got[lane]) && isnan(want))) continue;
      worst = isfinite(got[lane] - want) ? fmax(worst, fabs(got[lane] - want) / ulp) : INFINITY;
    }
  }
  report(name, worst, 4);
}

const ce::EpilogueArguments no_epilogue{nullptr, nullptr, nullptr, nullptr, nullptr, 0, nullptr, -INFINITY, INFINITY};

void check_matmul(const char* name, int (*routine)(const ce::MatmulArguments*), long m, long k, long n) {
  Floats a = random_floats(m * k), b = random_floats(n * k), c(m * n);
  const ce::BatchOfMatrices output{(char*)c.data(), 0, n, 1}, left{(char*)a.data(), 0, k, 1};
  const ce::MatmulArguments of{{1, m, k, n, output, left, {(char*)b.data(), 0, 1, k}}, 0, no_epilogue};
  double worst = routine(&of);
  for (long i = 0; i < m * n; ++i) {
    double sum = 0;
    for (long j = 0; j < k; ++j) sum += double(a[i / n * k + j]) * b[i % n * k + j];
    worst = fmax(worst, fabs(sum - c[i]));
  }
  report(name, worst, 2e-5);
}

// Halves from -2 to 2, or whole numbers for int8, whose sums are exact. The result must be those, rounded once.
void check_widening(const char* name, ce::Element real, ce::Element weight, long m, long k, long n, bool transposed) {
  const auto typed = [](Floats& values, ce::Element element) {
    std::vector<char> bytes(4 * values.size());
    for (unsigned long i = 0; i < values.size(); ++i) {
      const float x = values[i] = element == ce::int8 ? truncf(values[i] * 127) : roundf(values[i] * 4) / 2;
      if (element == ce::int8) ((signed char*)bytes.data())[i] = x;
      else if (element == ce::float16) ((__fp16*)bytes.data())[i] = x;
      else ((unsigned short*)bytes.data())[i] = *(const unsigned*)&x >> 16;
    }
    return bytes;
  };
  Floats a = random_floats(m * k), b = random_floats(n * k);
  std::vector<char> left = typed(a, real), right = typed(b, weight);
  std::vector<unsigned short> c(m * n);
  const long down = transposed ? 1 : n, across = transposed ? k : 1;
  const ce::BatchOfMatrices output{(char*)c.data(), 0, n, 1, real}, weights{right.data(), 0, down, across, weight};
  const ce::WideningArguments of{{1, m, k, n, output, {left.data(), 0, k, 1, real}, weights}};
  const auto routine = weight == ce::int8      ? ce_widening_matmul_int8
                       : weight == ce::float16 ? ce_widening_matmul_float16
                                               : ce_widening_matmul_bfloat16;
  double worst = routine(&of);
  for (long i = 0; i < m * n; ++i) {
    double sum = 0;
    for (long j = 0; j < k; ++j) sum += a[i / n * k + j] * b[j * down + i % n * across];
    const double ulp = sum ? ldexp(1, ilogb(sum) - (real == ce::float16 ? 10 : 7)) : 1;
    const unsigned wide = c[i] << 16;
    const float got = real == ce::float16 ? *(const __fp16*)&c[i] : *(const float*)&wide;
    worst = fmax(worst, fabs(rint(sum / ulp) * ulp - got));
  }
  report(name, worst, 0);
}

void check_convolution(const char* name, int (*routine)(const ce::ConvolutionArguments*), long groups, long width) {
  const long side = 9, channels = groups * width;
  Floats x = random_floats(side * side * channels), w = random_floats(channels * width * 9), y(x.size());
  const ce::Axis axis{side, side, 3, 1, 1, 1};
  const ce::Images input{x.data(), 0, 1, side * channels, channels}, output{y.data(), 0, 1, side * channels, channels};
  const ce::Images filters{w.data(), width * 9, 9, 3, 1};
  const ce::ConvolutionArguments of{1, groups, width, width, axis, axis, output, input, filters, 0, 0, no_epilogue};
  double worst = routine(&of);
  for (long i = 0; i < long(y.size()); ++i) {
    const long channel = i % channels;
    double sum = 0;
    for (long term = 0; term < width * 9; ++term) {
      const long row = i / channels / side + term % 9 / 3 - 1, column = i / channels % side + term % 3 - 1;
      if (row >= 0 && row < side && column >= 0 && column < side)
        sum += double(*input.at(0, channel / width * width + term / 9, row, column)) * w[channel * width * 9 + term];
    }
    worst = fmax(worst, fabs(sum - y[i]));
  }
  report(name, worst, 2e-5);
}

template <class Routine>
void check_attention(const char* name, Routine routine, long queries, long keys) {
  const long size = 21;
  Floats q = random_floats(queries * size), k = random_floats(keys * size), v = random_floats(k.size());
  Floats y(q.size()), logsumexps(queries);
  const auto head = [&](Floats& x) { return ce::Heads{(char*)x.data(), 0, 0, size, 1}; };
  const ce::AttentionArguments of{1, 1, 1, queries, keys, size, size, keys, head(q), head(k), head(v), head(y),
                                  logsumexps.data(), {0, 0, 1}, {}, 0, 1};
  double worst = routine(&of);
  for (long i = 0; i < queries * size; ++i) {
    double sum = 0, total = 0;
    for (long key = 0; key < keys; ++key) {
      double score = 0;
      for (long j = 0; j < size; ++j) score += double(q[i / size * size + j]) * k[key * size + j];
      total += exp(score), sum += exp(score) * v[key * size + i % size];
    }
    worst = fmax(worst, fabs(sum / total - y[i]));
  }
  report(name, worst, 2e-6);
}

int depthwise_alone(const ce::ConvolutionArguments* of) {
  const ce::DepthwiseArguments alone{*of};
  return ce_depthwise(&alone);
}

}  // namespace

#define CHECK_ULP(name, exact) \
  check_ulp(#name, [](ce::Vec x) { return ce::name(x); }, [](double x) { return exact(x); })
#define CHECK(name) CHECK_ULP(name, ::name)

int main() {
  CHECK(sqrt), CHECK(floor), CHECK(ceil), CHECK(trunc), CHECK_ULP(round, rint);
  CHECK(exp), CHECK(exp2), CHECK(expm1), CHECK(log), CHECK(log2), CHECK(log10), CHECK(log1p), CHECK(erf);
  CHECK(sin), CHECK(cos), CHECK(tan), CHECK(asin), CHECK(acos), CHECK(atan);
  CHECK(sinh), CHECK(cosh), CHECK(tanh), CHECK(asinh), CHECK(acosh), CHECK(atanh);
  check_matmul("matmul", ce_matmul, 37, 150, 61);
  check_matmul("thin_matmul", ce_thin_matmul, 5, 150, 61);
  for (const long rows : {1, 4, 37}) {
    for (const bool transposed : {false, true}) {
      check_widening("bfloat16", ce::bfloat16, ce::bfloat16, rows, 603, 61, transposed);
      check_widening("float16", ce::float16, ce::float16, rows, 603, 61, transposed);
      check_widening("int8", ce::float16, ce::int8, rows, 603, 61, transposed);
    }
  }
  check_attention("attention", ce_attention, 45, 300);
  check_attention("one query", ce_thin_attention_float32, 1, 300);
  check_convolution("convolution", ce_convolution, 2, 13);
  check_convolution("winograd", ce_convolution, 2, 19);
  check_convolution("depthwise", depthwise_alone, 19, 1);
  return failures;
}
