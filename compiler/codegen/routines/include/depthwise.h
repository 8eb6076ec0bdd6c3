// Convolutions in which each channel has a filter of its own, on images whose channels are contiguous.
// A transposed one must have stride 1.
// Needs: images.h

namespace ce {

class Depthwise {
 public:
  CE_INLINE Depthwise(const ConvolutionArguments& of, const Epilogue& epilogue, const float* filters)
      : of(of), epilogue(epilogue), filters(filters), tap_floats(round_up(of.groups, lanes)) {}

  __attribute__((noinline)) void row(long image, long row) const {
    const Axis& across = of.across;
    const Range rows = real_taps(of.down, row), all{0, across.taps};
    const long end = min(across.outputs, max(0, across.inputs + across.padding - across.window() + across.stride) / across.stride);
    const Range inside{ceil_div(max(0, across.padding), across.stride), end};
    for (long column = 0; column < across.outputs;) {
      if (column >= inside.begin && column < inside.end && inside.size() >= run) {
        column = min(column, inside.end - run);  // the last run overlaps the one before
        pixels<run>(image, row, column, rows, all);
        column += run;
      } else {
        pixels<1>(image, row, column, rows, real_taps(across, column));
        column += 1;
      }
    }
  }

 private:
  static constexpr int run = 6;

  // The taps of an output that do not fall on padding.
  CE_OUT_OF_LINE Range real_taps(const Axis& axis, long output) {
    const long first = output * axis.stride - axis.padding;
    return {ceil_div(max(0, -first), axis.dilation), min(axis.taps, ceil_div(max(0, axis.inputs - first), axis.dilation))};
  }

  template <int count>
  __attribute__((noinline)) void pixels(long image, long row, long column, Range rows, Range columns) const {
    const Images& x = of.input;
    const long tap_row = of.down.dilation * x.row_stride, tap_column = of.across.dilation * x.column_stride;
    const long step = of.across.stride * x.column_stride, output_step = of.output.column_stride;
    const long channels = of.groups, filter_row = of.across.taps * tap_floats, filter_column = tap_floats;
    const float* corner = x.at(image, 0, row * of.down.stride - of.down.padding, column * of.across.stride - of.across.padding);
    corner += rows.begin * tap_row + columns.begin * tap_column;
    const float* first_filter = filters + rows.begin * filter_row + columns.begin * filter_column;
    float* output = of.output.at(image, 0, row, column);
    const Epilogue epilogue = this->epilogue;
    for (long channel = 0; channel < channels; channel += lanes) {
      const FirstLanes part(channels - channel);
      Vec sums[count] = {};
      for (long y = 0; y < rows.size(); ++y) {
        const float *input = corner + y * tap_row + channel, *filter = first_filter + y * filter_row + channel;
        for (long taps = columns.size(); taps > 0; --taps, input += tap_column, filter += filter_column) {
          const Vec weight = load(filter);
          CE_UNROLLED for (int i = 0; i < count; ++i) sums[i] = multiply_add(part.load(input + i * step), weight, sums[i]);
        }
      }
      const ColumnEpilogue finish(epilogue, channel, part);
      CE_UNROLLED for (int i = 0; i < count; ++i) finish.store(output + i * output_step + channel, sums[i]);
    }
  }

  const ConvolutionArguments& of;
  const Epilogue& epilogue;
  const float* filters;  // [tap][channel]
  long tap_floats;
};

}  // namespace ce

extern "C" int ce_depthwise(const ce::ConvolutionArguments* arguments) {
  using namespace ce;
  ConvolutionArguments of = *arguments;
  const long channels = of.groups, tap_floats = round_up(channels, lanes), taps = of.taps();
  if (of.pixels() == 0) return done;
  const Scratch shared((taps + 2) * tap_floats, Scratch::shared_slot);
  if (!shared.data()) return out_of_memory;
  const Epilogue epilogue = of.epilogue.prepare(of.output.data, channels, shared.data() + taps * tap_floats);
  // Transposed, it is a plain convolution with the taps in reverse.
  const long tap_step = of.transposed ? -tap_floats : tap_floats;
  float* const first_tap = shared.data() + (of.transposed ? (taps - 1) * tap_floats : 0);
  if (of.transposed) {
    of.down.padding = of.down.window() - 1 - of.down.padding;
    of.across.padding = of.across.window() - 1 - of.across.padding;
  }
  for (long y = 0; y < of.down.taps; ++y) {
    const Matrix row{of.filters.at(0, 0, y, 0), of.filters.column_stride, of.filters.batch_stride};
    pack(first_tap + y * of.across.taps * tap_step, tap_step, row, of.across.taps, channels);
  }
  const Depthwise depthwise(of, epilogue, shared.data());
  parallel(4.0 * of.pixels() * channels * taps > work_worth_threads, [&](int thread, int threads) {
    const Range rows = share(of.images * of.down.outputs, thread, threads);
    for (long row = rows.begin; row < rows.end; ++row) depthwise.row(row / of.down.outputs, row % of.down.outputs);
  });
  return done;
}
