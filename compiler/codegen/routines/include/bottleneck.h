// A depthwise convolution, together with the 1x1 convolutions before and after it where the caller gives them.
//
// In the blocks of MobileNet and its kin, the images between the three are six times as large as those outside, and
// moving them costs more than computing them. So a thread takes a band of rows through all three, within its cache.
// Needs: channelwise.h tile.h

namespace ce {

struct PointwiseArguments {
  Matrix filters;       // a row for each input channel; null if there is no such convolution
  long outer_channels;  // on the side away from the depthwise convolution
  EpilogueArguments epilogue;
};

// With `before`, the input is that convolution's; with `after`, so is the output. Such an image has no gaps.
struct DepthwiseArguments {
  ConvolutionArguments depthwise;
  PointwiseArguments before, after;
};

class Pointwise {
 public:
  CE_INLINE static long floats(const PointwiseArguments& of, long depth, long columns) {
    return of.filters.data ? round_up(depth, 16) + (depth + 2) * round_up(columns, 16) : 0;
  }

  __attribute__((noinline)) Pointwise(const PointwiseArguments& of, long depth, long columns, const float* output,
                                      float* memory)
      : depth(depth), columns(columns), offsets((int*)memory), panels(memory + round_up(depth, 16)) {
    if (!of.filters.data) return;
    strided_terms(offsets, depth, 1);
    pack_panels(panels, of.filters, depth, columns);
    epilogue = of.epilogue.prepare(output, columns, 2 * tile_rows * columns, panels + depth * round_up(columns, 16));
  }

  __attribute__((noinline)) void apply(float* to, const float* from, long pixels, Lookahead next) const {
    next.spread_over(ceil_div(pixels, tile_rows) * ceil_div(columns, panel_columns));
    Tile tile;
    float* outputs[tile_rows];
    for (long pixel = 0; pixel < pixels; pixel += tile_rows) {
      const long count = min(tile_rows, pixels - pixel);
      CE_UNROLLED for (long r = 0; r < tile_rows; ++r) {
        tile.rows[r] = from + (pixel + min(r, count - 1)) * depth;
        outputs[r] = to + (pixel + r) * columns;
      }
      for (long column = 0; column < columns; column += panel_columns) {
        const long width = panel_width(columns - column);
        multiply_tile(tile, {offsets, true}, depth, panels + column * depth, width, next);
        store_tile(tile, outputs, count, column, min(width, columns - column), false, epilogue);
      }
      epilogue.activate(outputs[0], count, columns, columns);
    }
  }

 private:
  long depth, columns;
  int* offsets;
  float* panels;
  Epilogue epilogue;
};

class Bottleneck {
 public:
  CE_INLINE Bottleneck(const DepthwiseArguments& of, const Channelwise& middle, float* memory)
      : of(of),
        middle(middle),
        before(of.before, of.before.outer_channels, channels, nullptr, memory),
        after(of.after, channels, of.after.outer_channels, of.depthwise.output.data,
              memory + Pointwise::floats(of.before, of.before.outer_channels, channels)) {}

  CE_INLINE Status run(double work) const {
    const long floats = wide_floats + band * across.outputs * channels;
    const long bands = ceil_div(down.outputs, band);
    Tasks tasks(of.depthwise.images * bands, max_threads());
    return parallel_with_scratch(work, floats, [&](int thread, int threads, float* scratch) {
      Range held{0, 0};
      long previous = -1;
      for (Tasks::Worker worker{tasks, thread, threads}; worker.next(); previous = worker.task) {
        const long row = worker.task % bands * band;
        if (row == 0 || worker.task != previous + 1) held = {0, 0};
        compute_band(worker.task / bands, row, scratch, held);
      }
    });
  }

 private:
  static constexpr long band_floats = 32 * 1024;

  // `held` is the rows of the widened image that the band before has left in the scratch memory.
  CE_INLINE void compute_band(long image, long row, float* scratch, Range& held) const {
    const Images &input = of.depthwise.input, &output = of.depthwise.output;
    float *const wide = scratch, *const filtered = scratch + wide_floats;
    const long wide_row = across.inputs * channels, filtered_row = across.outputs * channels;
    const long count = min(band, down.outputs - row);
    Channelwise banded = middle;
    if (of.before.filters.data) {
      const long top = row * down.stride - down.padding, bottom = top + (count - 1) * down.stride + down.window();
      const Range needed{min(max(top, 0), down.inputs), min(max(bottom, 0), down.inputs)};
      const long kept = max(0, held.end - needed.begin), pixels = (needed.size() - kept) * across.inputs;
      if (kept) __builtin_memmove(wide, wide + (needed.begin - held.begin) * wide_row, kept * wide_row * 4);
      const Lookahead next({input.at(image, 0, needed.end, 0), 0, 1}, 1, pixels * of.before.outer_channels);
      before.apply(wide + kept * wide_row, input.at(image, 0, needed.begin + kept, 0), pixels, next);
      banded.of.input = {wide - needed.begin * wide_row, 0, 1, wide_row, channels};
      banded.input_is_cached = true;
      held = needed;
    }
    if (of.after.filters.data) banded.of.output = {filtered - row * filtered_row, 0, 1, filtered_row, channels};
    for (long r = row; r < row + count; ++r) banded.row(image, r, {0, across.outputs});
    if (of.after.filters.data) after.apply(output.at(image, 0, row, 0), filtered, count * across.outputs, {});
  }

  const DepthwiseArguments& of;
  const Channelwise& middle;
  const Axis &down = of.depthwise.down, &across = of.depthwise.across;
  const long channels = of.depthwise.groups;
  const long share_of_rows = ceil_div(of.depthwise.images * down.outputs, max_threads());
  const long band = even_block(down.outputs, min(band_floats / (across.inputs * channels * down.stride), share_of_rows));
  const long wide_floats = round_up(((band - 1) * down.stride + down.window()) * across.inputs * channels, 16);
  const Pointwise before, after;
};

// Gives the `slide` for a width and stride of filter, or null.
using ChooseSlide = Channelwise::Run (*)(long taps, long stride);

CE_OUT_OF_LINE Status run_phase(const DepthwiseArguments& of, ChooseSlide choose) {
  const long channels = of.depthwise.groups, own = Channelwise::floats(of.depthwise);
  if (of.depthwise.pixels() == 0) return done;
  const long others = Pointwise::floats(of.before, of.before.outer_channels, channels) +
                      Pointwise::floats(of.after, channels, of.after.outer_channels);
  const Scratch shared(own + others, Scratch::shared_slot);
  if (!shared.data()) return out_of_memory;
  const Axis& across = of.depthwise.across;
  const Channelwise depthwise(of.depthwise, choose(across.taps, across.stride), shared.data());
  const double work = 4.0 * of.depthwise.pixels() * channels * of.depthwise.taps();  // it runs at a quarter of peak
  if (others) return Bottleneck(of, depthwise, shared.data() + own).run(work);
  depthwise.run_alone(work > work_worth_threads);
  return done;
}

CE_INLINE Status run_depthwise(const DepthwiseArguments& of, ChooseSlide choose) {
  const ConvolutionArguments& whole = of.depthwise;
  if (!whole.transposed) return run_phase(of, choose);
  for (long number = 0; number < whole.down.stride * whole.across.stride; ++number)
    if (const Status status = run_phase({phase_of(whole, number)}, choose)) return status;
  return done;
}

}  // namespace ce
