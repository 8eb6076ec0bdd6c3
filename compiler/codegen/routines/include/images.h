// The arguments of the convolution routines, and the padded copy of an input that their inner loops read.
// Needs: pack.h epilogue.h

namespace ce {

// Also a filter bank, whose batch is the output channel.
struct Images {
  float* data;
  long batch_stride, channel_stride, row_stride, column_stride;
  CE_INLINE float* at(long image, long channel, long row, long column) const {
    return data + image * batch_stride + channel * channel_stride + row * row_stride + column * column_stride;
  }
};

// One spatial dimension. Output i reads the inputs i * stride - padding + tap * dilation.
struct Axis {
  long inputs, outputs, taps, stride, padding, dilation;
  CE_INLINE long window() const { return (taps - 1) * dilation + 1; }
  CE_INLINE long span() const { return (outputs - 1) * stride + window(); }  // all that is read, padding included
  CE_INLINE bool padded() const { return padding > 0 || span() - padding > inputs; }
};

struct ConvolutionArguments {
  long images, groups, input_channels, output_channels;  // channels are counted within a group
  Axis down, across;
  Images output, input, filters;  // the output's channels are contiguous
  // A transposed convolution, which is also the gradient of an input: the stride spaces the inputs, and the filters'
  // first dimension is the input channel. It may have a stride or a dilation, not both.
  long transposed;
  long prepacked;  // whether `filters` holds panels
  EpilogueArguments epilogue;

  CE_INLINE long pixels() const { return images * down.outputs * across.outputs; }
  CE_INLINE long taps() const { return down.taps * across.taps; }
};

// The outputs phase, phase + stride, ... of a transposed convolution are a plain one, with flipped filters, over
// every stride-th tap from `first_tap`.
CE_OUT_OF_LINE Axis phase_of(const Axis& axis, long phase, long& first_tap) {
  first_tap = (phase + axis.padding) % axis.stride;
  const long taps = max(0, ceil_div(axis.taps - first_tap, axis.stride));
  const long padding = (taps - 1) * axis.dilation - (phase + axis.padding) / axis.stride;
  return {axis.inputs, ceil_div(axis.outputs - phase, axis.stride), taps, 1, padding, axis.dilation};
}

// A transposed convolution has a phase for each pair of remainders by its strides.
CE_INLINE ConvolutionArguments phase_of(const ConvolutionArguments& of, long number) {
  const long row = number / of.across.stride, column = number % of.across.stride;
  const auto spaced = [&](const Images& all, long row, long column) {
    return Images{all.at(0, 0, row, column), all.batch_stride, all.channel_stride, all.row_stride * of.down.stride,
                  all.column_stride * of.across.stride};
  };
  ConvolutionArguments phase = of;
  long tap_row, tap_column;
  phase.down = phase_of(of.down, row, tap_row);
  phase.across = phase_of(of.across, column, tap_column);
  phase.filters = spaced(of.filters, tap_row, tap_column);
  phase.output = spaced(of.output, row, column);
  if (of.epilogue.residual) phase.epilogue.residual += phase.output.data - of.output.data;
  return phase;
}

// The patches under a run of output pixels, for some channels: term k of a pixel is at its base plus offsets[k].
// They are copied, with their padding, unless they can be read where they lie. The copy is a few percent of the work
// that follows, and leaves the inner loop with no borders.
class Patches {
 public:
  struct Cursor {
    const ConvolutionArguments& of;
    const float* left;
    float* output;
    long image_stride, row_stride, column_stride;  // from one output pixel's patch to the next
    long image, row, column;
    bool consecutive;  // whether term k is k floats from the base

    CE_INLINE void next(const float*& patch, float*& output_pixel) {
      patch = left + image * image_stride + row * row_stride + column * column_stride;
      output_pixel = output + image * of.output.batch_stride + row * of.output.row_stride;
      output_pixel += column * of.output.column_stride;
      if (++column < of.across.outputs) return;
      column = 0;
      if (++row == of.down.outputs) row = 0, ++image;
    }
  };

  // Runs will be about `floats` large once copied, and at most `most_pixels` long.
  __attribute__((noinline)) Patches(const ConvolutionArguments& of, long channels, long floats, long most_pixels)
      : of(of), planar(of.input.channel_stride != 1 && of.input.column_stride == 1) {
    const Axis &down = of.down, &across = of.across;
    const bool offsets_fit = of.input.at(of.images, 0, down.inputs, across.inputs) - of.input.data < 1 << 30;
    copied = down.padded() || across.padded() || of.input.channel_stride != 1 || !offsets_fit;
    pixel_floats = planar ? 1 : padded_stride(channels);
    const long column_floats = planar ? channels : pixel_floats;
    within_rows = across.outputs > longest_whole_row;
    long rows = down.window();
    if (within_rows) {
      pixels = min(longest_whole_row, most_pixels);
      width = (pixels - 1) * across.stride + across.window();
    } else {
      width = across.span();
      const long input_rows = max(floats / (width * column_floats), 2 * down.window());
      pixels = min(round_up(min(ceil_div(input_rows, down.stride) * across.outputs, of.pixels()), 6), most_pixels);
      const long touched = pixels / across.outputs + 2;
      rows = touched * down.stride + (touched / down.outputs + 2) * down.window();
    }
    plane_floats = padded_stride(rows * width * pixel_floats + lanes);
    scratch_floats = copied ? plane_floats * (planar ? channels : 1) : 0;
  }

  CE_INLINE long end_of_run(long start) const {
    return within_rows ? min(start + pixels, round_up(start + 1, of.across.outputs)) : start + pixels;
  }

  // `flipped` reverses the order of the taps.
  __attribute__((noinline)) Cursor stage(float* scratch, int* offsets, long group, Range run, Range channels,
                                         bool flipped) const {
    const Axis &down = of.down, &across = of.across;
    const long first_row = run.begin / across.outputs, first_column = run.begin % across.outputs;
    const long first_channel = group * of.input_channels + channels.begin;
    Images from = of.input;
    from.data = from.at(0, first_channel, -down.padding, -across.padding);
    if (copied) {
      const Range rows{padded_row(first_row), padded_row((run.end - 1) / across.outputs) + down.window()};
      const long left = within_rows ? first_column * across.stride : 0, row_floats = width * pixel_floats;
      for (long row = rows.begin; row < rows.end; ++row)
        copy_row(scratch + (row - rows.begin) * row_floats, row, left, first_channel, channels.size());
      float* const origin = scratch - rows.begin * row_floats - left * pixel_floats;
      from = {origin, down.span() * row_floats, planar ? plane_floats : 1, row_floats, pixel_floats};
    }
    const long taps = of.taps();
    for (long tap = 0; tap < taps; ++tap) {
      const long row = tap / across.taps * down.dilation, column = tap % across.taps * across.dilation;
      offsets[flipped ? taps - 1 - tap : tap] = row * from.row_stride + column * from.column_stride;
    }
    for (long term = taps; term < channels.size() * taps; ++term)
      offsets[term] = taps == 1 ? term * from.channel_stride : offsets[term - taps] + from.channel_stride;
    return {of, from.data, of.output.data + group * of.output_channels,
            from.batch_stride, from.row_stride * down.stride, from.column_stride * across.stride,
            first_row / down.outputs, first_row % down.outputs, first_column, taps == 1 && from.channel_stride == 1};
  }

  // Roughly what the run from pixel `start` reads, and the run before it did not.
  __attribute__((noinline)) Lookahead lookahead(long group, long start, Range channels) const {
    const Axis &down = of.down, &across = of.across;
    const long row = start / across.outputs, y = row % down.outputs * down.stride - down.padding + down.window() - 1;
    const long channel = group * of.input_channels + channels.begin, x = start % across.outputs * across.stride;
    const Matrix next{of.input.at(row / down.outputs, channel, y, x), of.input.column_stride, of.input.channel_stride};
    return {next, pixels * down.stride * across.stride, channels.size()};
  }

  long scratch_floats;

 private:
  // Longer rows, as in sound, are copied a piece at a time, and a run then ends with its row.
  static constexpr long longest_whole_row = 384;

  // Rows of outputs, and padded rows of inputs, are counted through all images.
  CE_INLINE long padded_row(long output_row) const {
    return output_row / of.down.outputs * of.down.span() + output_row % of.down.outputs * of.down.stride;
  }

  // Rows are copied in order, since packing may write zeros past the end of one.
  __attribute__((noinline)) void copy_row(float* to, long row, long left, long channel, long channels) const {
    const long y = row % of.down.span() - of.down.padding, padding = of.across.padding - left;
    const long begin = min(max(0, padding), width);
    const long end = y < 0 || y >= of.down.inputs ? begin : max(begin, min(width, of.across.inputs + padding));
    for (long plane = 0; plane < (planar ? channels : 1); ++plane) {
      clear(to + plane * plane_floats, begin * pixel_floats);
      clear(to + plane * plane_floats + end * pixel_floats, (width - end) * pixel_floats);
    }
    if (end == begin) return;
    const float* first = of.input.at(row / of.down.span(), channel, y, begin - padding);
    const Matrix real{first, of.input.column_stride, of.input.channel_stride};
    if (planar) pack(to + begin, plane_floats, real.transposed(), channels, end - begin);
    else pack(to + begin * pixel_floats, pixel_floats, real, end - begin, channels);
  }

  const ConvolutionArguments& of;
  bool planar, copied, within_rows;
  long pixels, width, pixel_floats, plane_floats;
};

}  // namespace ce
