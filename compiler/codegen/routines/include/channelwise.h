// Depthwise convolutions, in which each channel has a filter of its own, on images whose channels are contiguous.
// A transposed one comes as its phases.
// Needs: images.h

namespace ce {

class Channelwise {
 public:
  static constexpr int run = 7;  // pixels at once; it divides the widths that a 224-pixel image shrinks to
  static constexpr long longest_piece = 256;  // a longer row, as in sound, is shared among threads
  using Run = void (Channelwise::*)(long image, long row, long column, Range rows) const;

  CE_INLINE static long floats(const ConvolutionArguments& of) { return (of.taps() + 2) * round_up(of.groups, 16); }

  CE_INLINE Channelwise(const ConvolutionArguments& given, Run slide, float* memory)
      : of(given), filters(memory), tap_floats(round_up(of.groups, 16)) {
    const Axis& across = of.across;
    const long tap_step = of.transposed ? -tap_floats : tap_floats;
    float* const first_tap = memory + (of.transposed ? (of.taps() - 1) * tap_floats : 0);
    for (long y = 0; y < of.down.taps; ++y) {
      const Matrix row{of.filters.at(0, 0, y, 0), of.filters.column_stride, of.filters.batch_stride};
      pack(first_tap + y * across.taps * tap_step, tap_step, row, across.taps, of.groups);
    }
    const long border = max(across.padding, across.span() - across.padding - across.inputs);
    const bool fills_a_run = across.outputs >= run && of.groups >= lanes;
    sliding = across.dilation == 1 && border <= across.taps / 2 && fills_a_run ? slide : nullptr;
    epilogue = of.epilogue.prepare(of.output.data, of.groups, of.output.row_stride, memory + of.taps() * tap_floats);
  }

  CE_INLINE void run_alone(bool worthwhile) const {
    const long pieces = ceil_div(of.across.outputs, longest_piece);
    Tasks tasks(of.images * of.down.outputs * pieces, max_threads());
    parallel(worthwhile, [&](int thread, int threads) {
      for (Tasks::Worker worker{tasks, thread, threads}; worker.next();) {
        const long task = worker.task, index = task / pieces;
        row(index / of.down.outputs, index % of.down.outputs, share(of.across.outputs, task % pieces, pieces));
      }
    });
  }

  // A run of pixels, for which each input is loaded once for all the taps that it meets.
  template <int taps, int stride>
  __attribute__((noinline)) void slide(long image, long row, long column, Range rows) const {
    constexpr int inputs = (run - 1) * stride + taps;
    const long left = column * stride - of.across.padding, channels = of.groups, filter_step = tap_floats;
    const long step = of.input.column_stride, tap_row = of.down.dilation * of.input.row_stride;
    const long ahead = of.down.stride * of.input.row_stride, output_step = of.output.column_stride;
    const Range real{-left, of.across.inputs - left};
    const float* corner = of.input.at(image, 0, row * of.down.stride - of.down.padding, left);
    float* output = of.output.at(image, 0, row, column);
    const Epilogue epilogue = this->epilogue;
    const long first_fetched = input_is_cached ? rows.end : rows.end - stride;
    for (long next = 0; next < channels; next += lanes) {
      const long channel = min(next, channels - lanes);  // the last vector may overlap the one before
      Vec sums[run] = {};
      for (long y = rows.begin; y < rows.end; ++y) {
        const float *input = corner + y * tap_row + channel, *filter = filters + taps * y * filter_step + channel;
        Vec weights[taps];
        CE_UNROLLED for (int tap = 0; tap < taps; ++tap) weights[tap] = load(filter + tap * filter_step);
        if (y >= first_fetched && next % 16 == 0) {
          CE_UNROLLED for (int i = 0; i < run * stride; ++i) __builtin_prefetch(input + ahead + (i + taps / 2) * step);
        }
        CE_UNROLLED for (int i = 0; i < inputs; ++i, input += step) {
          if ((i < taps / 2 && i < real.begin) || (i >= inputs - taps / 2 && i >= real.end)) continue;
          const Vec x = load_once(input);
          CE_UNROLLED for (int tap = i % stride; tap < taps; tap += stride) {
            const int pixel = (i - tap) / stride;
            if (i >= tap && pixel < run) sums[pixel] = multiply_add(x, weights[tap], sums[pixel]);
          }
        }
      }
      const ColumnEpilogue finish(epilogue, channel, lanes);
      float* to = output + channel;
      CE_UNROLLED for (int i = 0; i < run; ++i, to += output_step) finish.store(to, sums[i]);
    }
  }

  __attribute__((noinline)) void row(long image, long row, Range columns) const {
    const Axis& across = of.across;
    const Range rows = real_taps(of.down, row);
    const long room = max(0, across.inputs + across.padding - across.window() + across.stride);
    Range inside = columns;
    if (!sliding) {
      inside.begin = max(inside.begin, ceil_div(max(0, across.padding), across.stride));
      inside.end = min(inside.end, room / across.stride);
    }
    for (long column = columns.begin; column < columns.end;) {
      if (column >= inside.begin && column < inside.end && inside.size() >= run) {
        column = min(column, inside.end - run);  // the last run may overlap the one before
        if (sliding) (this->*sliding)(image, row, column, rows);
        else pixels<run>(image, row, column, rows, {0, across.taps});
        column += run;
      } else {
        pixels<1>(image, row, column, rows, real_taps(across, column));
        column += 1;
      }
    }
    epilogue.activate(of.output.at(image, 0, row, columns.begin), columns.size(), of.output.column_stride, of.groups);
  }

  ConvolutionArguments of;
  bool input_is_cached = false;

 private:
  const float* filters;  // [tap][channel]
  long tap_floats;
  Run sliding;
  Epilogue epilogue;

  // The taps of an output that do not fall on padding.
  CE_OUT_OF_LINE Range real_taps(const Axis& axis, long output) {
    const long first = output * axis.stride - axis.padding;
    const long end = ceil_div(max(0, axis.inputs - first), axis.dilation);
    return {ceil_div(max(0, -first), axis.dilation), min(axis.taps, end)};
  }

  // Pixels that all have the same real taps, for a filter of any shape.
  template <int count>
  __attribute__((noinline)) void pixels(long image, long row, long column, Range rows, Range columns) const {
    const Axis &down = of.down, &across = of.across;
    const long tap_row = down.dilation * of.input.row_stride, tap_column = across.dilation * of.input.column_stride;
    const long step = across.stride * of.input.column_stride, output_step = of.output.column_stride;
    const long channels = of.groups, filter_row = across.taps * tap_floats, filter_column = tap_floats;
    const long top = row * down.stride - down.padding, left = column * across.stride - across.padding;
    const float* corner = of.input.at(image, 0, top, left);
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
          CE_UNROLLED for (int i = 0; i < count; ++i)
            sums[i] = multiply_add(part.load(input + i * step), weight, sums[i]);
        }
      }
      CE_UNROLLED for (int i = 0; i < count; ++i) __builtin_prefetch(ahead + channel + i * step);
      const ColumnEpilogue finish(epilogue, channel, part);
      CE_UNROLLED for (int i = 0; i < count; ++i) finish.store(output + i * output_step + channel, sums[i]);
    }
  }
};

}  // namespace ce
