// The gradient of a depthwise convolution's filters: for each tap and channel, a sum over all pixels.
//
// The arguments are those of the forward convolution: `output` is the gradient that comes in, and `filters`, which must
// be contiguous, is written. The channels of both images are contiguous, and lie along the lanes.
// Needs: images.h

namespace ce {

class DepthwiseGradient {
 public:
  CE_INLINE DepthwiseGradient(const ConvolutionArguments& of) : of(of) {}

  // The shape fixes the parts, so the order of a sum does not depend on the number of threads.
  CE_INLINE Status run() const {
    const long runs = of.images * of.down.outputs * runs_in_a_row, blocks = ceil_div(of.groups, block_channels);
    const long parts = max(1, min(ceil_div(runs, runs_in_a_sum), most_parts));
    const long size = of.taps() * block_channels;
    const Scratch partial(parts * blocks * size, Scratch::shared_slot);
    if (!partial.data()) return out_of_memory;
    Tasks tasks(parts * blocks, max_threads());
    const double work = 4.0 * of.pixels() * of.groups * of.taps();  // it is bound by its loads
    const Status status = parallel_with_scratch(work, size, [&](int thread, int threads, float* sums) {
      for (Tasks::Worker worker{tasks, thread, threads}; worker.next();) {
        const Range own = share(runs, worker.task / blocks, parts);
        float* const totals = partial.data() + worker.task * size;
        clear(totals, size), clear(sums, size);
        for (long run = own.begin; run < own.end; ++run) {
          add_run(sums, run, worker.task % blocks * block_channels);
          if ((own.end - 1 - run) % runs_in_a_sum == 0) carry_over(totals, sums, size);
        }
      }
    });
    if (status != done) return status;
    for (long part = 1; part < parts; ++part)
      carry_over(partial.data(), partial.data() + part * blocks * size, blocks * size);
    for (long channel = 0; channel < of.groups; ++channel) {
      const float* const totals = partial.data() + channel / block_channels * size + channel % block_channels;
      float* const filter = of.filters.data + channel * of.taps();
      for (long tap = 0; tap < of.taps(); ++tap) filter[tap] = totals[tap * block_channels];
    }
    return done;
  }

 private:
  static constexpr int vectors = 32 / lanes;
  static constexpr long block_channels = vectors * lanes;
  static constexpr long longest_run = 64, runs_in_a_sum = 32, most_parts = 64;

  // A run of pixels in one row. It stays in the first-level cache for all the taps.
  __attribute__((noinline)) void add_run(float* sums, long run, long channel) const {
    const Axis &down = of.down, &across = of.across;
    const long image = run / runs_in_a_row / down.outputs, row = run / runs_in_a_row % down.outputs;
    const Range columns = share(across.outputs, run % runs_in_a_row, runs_in_a_row);
    const long input_step = across.stride * of.input.column_stride, gradient_step = of.output.column_stride;
    for (long x = 0; x < across.taps; ++x) {
      const long left = x * across.dilation - across.padding;
      const long first = max(columns.begin, ceil_div(max(0, -left), across.stride));
      const long count = min(columns.end, ceil_div(max(0, across.inputs - left), across.stride)) - first;
      for (long y = 0; y < down.taps; ++y) {
        const long input_row = row * down.stride + y * down.dilation - down.padding;
        if (input_row < 0 || input_row >= down.inputs) continue;
        const float* const input = of.input.at(image, channel, input_row, first * across.stride + left);
        const float* const gradient = of.output.at(image, channel, row, first);
        float* const to = sums + (y * across.taps + x) * block_channels;
        if (of.groups - channel >= block_channels) {
          add_products<vectors>(to, input, input_step, gradient, gradient_step, count, lanes);
          continue;
        }
        for (long i = 0; channel + i < of.groups; i += lanes)
          add_products<1>(to + i, input + i, input_step, gradient + i, gradient_step, count, of.groups - channel - i);
      }
    }
  }

  template <int together>
  CE_INLINE static void add_products(float* to, const float* left, long left_step, const float* right, long right_step,
                                     long count, FirstLanes part) {
    Vec sums[together] = {};
    for (; count > 0; --count, left += left_step, right += right_step) {
      CE_UNROLLED for (int v = 0; v < together; ++v)
        sums[v] = multiply_add(part.load(left + v * lanes), part.load(right + v * lanes), sums[v]);
    }
    CE_UNROLLED for (int v = 0; v < together; ++v) store(to + v * lanes, load(to + v * lanes) + sums[v]);
  }

  const ConvolutionArguments& of;
  const long runs_in_a_row = ceil_div(of.across.outputs, longest_run);
};

}  // namespace ce

extern "C" int ce_depthwise_gradient(const ce::ConvolutionArguments* of) { return ce::DepthwiseGradient(*of).run(); }
