// A convolution seen as a product: pixels are rows, output channels are columns, and the filters are the right
// operand, with its terms in the order (channel, tap). A transposed convolution becomes several plain ones.
// Needs: images.h product.h

namespace ce {

struct FilterProduct : Product {
  const ConvolutionArguments& of;
  long group_stride;  // of the filters
  bool flipped;

  CE_INLINE const float* filters(const Block& block) const {
    return of.filters.at(block.columns.begin, block.channels.begin, 0, 0) + block.batch * group_stride;
  }
  CE_INLINE bool taps_are_dense() const {
    return (of.across.taps == 1 || of.filters.column_stride == 1) &&
           (of.down.taps == 1 || of.filters.row_stride == of.across.taps);
  }
  CE_INLINE bool terms_are_evenly_spaced() const {
    return taps == 1 || (taps_are_dense() && of.filters.channel_stride == taps);
  }
  CE_INLINE Matrix terms(const Block& block) const {
    return {filters(block), taps == 1 ? of.filters.channel_stride : 1, of.filters.batch_stride};
  }

  __attribute__((noinline)) void pack_right(float* to, const Block& block) const {
    const Images& w = of.filters;
    const long channels = block.channels.size(), depth = channels * taps, columns = block.columns.size();
    if (terms_are_evenly_spaced()) return pack_panels(to, terms(block), depth, columns);
    for (long column = 0; column < columns; column += panel_columns, to += depth * panel_columns) {
      const long width = panel_width(columns - column), count = min(width, columns - column);
      const float* from = filters(block) + column * w.batch_stride;
      if (taps_are_dense()) {
        for (long c = 0; c < channels; ++c)
          pack(to + c * taps * width, width, {from + c * w.channel_stride, 1, w.batch_stride}, taps, count);
      } else {
        for (long tap = 0; tap < taps; ++tap) {
          const float* first = from + tap / of.across.taps * w.row_stride + tap % of.across.taps * w.column_stride;
          pack(to + tap * width, taps * width, {first, w.channel_stride, w.batch_stride}, channels, count);
        }
      }
    }
  }

  __attribute__((noinline)) Lookahead right_lookahead(const Block& block) const {
    if (terms_are_evenly_spaced()) return {terms(block), block.channels.size() * taps, block.columns.size()};
    if (of.filters.batch_stride > of.filters.channel_stride) return {};
    const Matrix by_channel{filters(block), of.filters.channel_stride, 1};
    return {by_channel, block.channels.size(), block.columns.size() * of.filters.batch_stride};
  }
};

using Convolve = Status (*)(const FilterProduct&);

CE_OUT_OF_LINE Status run_plain(ConvolutionArguments of, const Epilogue& epilogue, long group_stride,
                                Convolve convolve) {
  if (of.pixels() == 0) return done;
  if (of.taps() == 0 || of.input_channels == 0) {
    of.input = of.filters = {(float*)&zero, 0, 0, 0, 0};
    of.input_channels = 1, of.prepacked = false, group_stride = 0;
    of.down = {of.down.outputs, of.down.outputs, 1, 1, 0, 1};
    of.across = {of.across.outputs, of.across.outputs, 1, 1, 0, 1};
  }
  const float* prepacked = of.prepacked ? of.filters.data : nullptr;
  const long columns = of.output_channels;
  const Product product{of.groups, of.pixels(), columns, of.input_channels, of.taps(), prepacked, epilogue, columns};
  return convolve({product, of, group_stride, of.transposed != 0});
}

CE_OUT_OF_LINE Status run_convolution(const ConvolutionArguments& of, Convolve convolve) {
  const long channels = of.groups * of.output_channels;
  if (channels == 0) return done;
  const Scratch constants(2 * channels, Scratch::shared_slot);
  if (!constants.data()) return out_of_memory;
  const long ahead = 2 * tile_rows * of.output.column_stride;
  const Epilogue epilogue = of.epilogue.prepare(of.output.data, channels, ahead, constants.data());
  const long group_stride = (of.transposed ? of.input_channels : of.output_channels) * of.filters.batch_stride;
  if (!of.transposed) return run_plain(of, epilogue, group_stride, convolve);
  for (long number = 0; number < of.down.stride * of.across.stride; ++number) {
    ConvolutionArguments phase = phase_of(of, number);
    phase.filters.batch_stride = of.filters.channel_stride, phase.filters.channel_stride = of.filters.batch_stride;
    if (const Status status = run_plain(phase, epilogue, group_stride, convolve)) return status;
  }
  return done;
}

}  // namespace ce
