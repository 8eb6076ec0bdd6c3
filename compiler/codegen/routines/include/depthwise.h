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
    const bool narrow_border = across.padding <= 1 && across.span() - across.padding <= across.inputs + 1;
    if (across.taps == 3 && across.dilation == 1 && across.stride <= 2 && narrow_border && across.outputs >= run) {
      for (long column = 0; column < across.outputs; column += run)  // the last run may overlap the one before
        (this->*(across.stride == 1 ? &Depthwise::three_taps<1> : &Depthwise::three_taps<2>))(
            image, row, min(column, across.outputs - run), rows);
      return;
    }
    const long room = max(0, across.inputs + across.padding - across.window() + across.stride);
    const Range inside{ceil_div(max(0, across.padding), across.stride), min(across.outputs, room / across.stride)};
    for (long column = 0; column < across.outputs;) {
      if (column >= inside.begin && column < inside.end && inside.size() >= run) {
        column = min(column, inside.end - run);
        pixels<run>(image, row, column, rows, all);
        column += run;
      } else {
        pixels<1>(image, row, column, rows, real_taps(across, column));
        column += 1;
      }
    }
  }

 private:
  static constexpr int run = 7;  // pixels at once; it divides the widths that a 224-pixel image shrinks to

  // The taps of an output that do not fall on padding.
  CE_OUT_OF_LINE Range real_taps(const Axis& axis, long output) {
    const long first = output * axis.stride - axis.padding;
    return {ceil_div(max(0, -first), axis.dilation), min(axis.taps, ceil_div(max(0, axis.inputs - first), axis.dilation))};
  }

  // Filters three wide, for which each input is loaded once for all of its taps. Only a run's ends may be padding.
  template <int stride>
  __attribute__((noinline)) void three_taps(long image, long row, long column, Range rows) const {
    constexpr int inputs = (run - 1) * stride + 3;
    const long left = column * stride - of.across.padding, channels = of.groups, filter_step = tap_floats;
    const long step = of.input.column_stride, tap_row = of.down.dilation * of.input.row_stride;
    const long ahead = of.down.stride * of.input.row_stride, output_step = of.output.column_stride;
    const bool has_first = left >= 0, has_last = left + inputs <= of.across.inputs;
    const float* corner = of.input.at(image, 0, row * of.down.stride - of.down.padding, left);
    float* output = of.output.at(image, 0, row, column);
    const Epilogue epilogue = this->epilogue;
    for (long channel = 0; channel < channels; channel += lanes) {
      const FirstLanes part(channels - channel);
      Vec sums[run] = {};
      for (long y = rows.begin; y < rows.end; ++y) {
        const float *input = corner + y * tap_row + channel, *filter = filters + 3 * y * filter_step + channel;
        const Vec weights[3] = {load(filter), load(filter + filter_step), load(filter + 2 * filter_step)};
        if (y >= rows.end - stride) {
          CE_UNROLLED for (int i = 1; i <= run * stride; ++i) __builtin_prefetch(input + ahead + i * step);
        }
        CE_UNROLLED for (int i = 0; i < inputs; ++i, input += step) {
          if ((i == 0 && !has_first) || (i == inputs - 1 && !has_last)) continue;
          const Vec x = part.load(input);
          CE_UNROLLED for (int tap = i % stride; tap < 3; tap += stride) {
            const int pixel = (i - tap) / stride;
            if (i >= tap && pixel < run) sums[pixel] = multiply_add(x, weights[tap], sums[pixel]);
          }
        }
      }
      const ColumnEpilogue finish(epilogue, channel, part);
      float* to = output + channel;
      CE_UNROLLED for (int i = 0; i < run; ++i, to += output_step) finish.store(to, sums[i]);
    }
  }

  template <int count>
  __attribute__((noinline)) void pixels(long image, long row, long column, Range rows, Range columns) const {
    const Images& x = of.input;
    const long tap_row = of.down.dilation * x.row_stride, tap_column = of.across.dilation * x.column_stride;
    const long step = of.across.stride * x.column_stride, output_step = of.output.column_stride;
    const long channels = of.groups, filter_row = of.across.taps * tap_floats, filter_column = tap_floats;
    const float* corner = x.at(image, 0, row * of.down.stride - of.down.padding, column * of.across.stride - of.across.padding);
    corner += rows.begin * tap_row + columns.begin * tap_column;
    const float* ahead = corner + rows.size() * tap_row;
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
      CE_UNROLLED for (int i = 0; i < count; ++i) __builtin_prefetch(ahead + channel + i * step);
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
  const Epilogue epilogue = of.epilogue.prepare(of.output.data, channels, of.output.row_stride, shared.data() + taps * tap_floats);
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
