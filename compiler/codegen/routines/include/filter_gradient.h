// The gradient of a convolution's filters: for each (channel, tap) and output channel, a sum over all pixels.
//
// It is the convolution's own product turned round. The patches' offsets become the rows' bases, and the pixels'
// bases become the offsets. The arguments are those of the forward convolution: `output` is the gradient that comes
// in, and `filters`, which must be contiguous, is written.
// Needs: images.h tile.h

namespace ce {

class FilterGradient {
 public:
  CE_INLINE FilterGradient(const ConvolutionArguments& of) : of(of) {}

  CE_INLINE Status run() const {
    const long channel_blocks = ceil_div(of.input_channels, channel_block);
    const long panels = ceil_div(of.output_channels, block_columns), tasks = of.groups * panels * channel_blocks;
    const double work = double(of.pixels() * of.groups) * of.input_channels * of.output_channels * of.taps();
    // With too few blocks of filters for the threads, they split the pixels too, and their sums are added at the end.
    const long threads = work > work_worth_threads ? max_threads() : 1;
    const long wanted = tasks % threads == 0 ? 1 : min(threads, ceil_div(4 * threads, tasks));
    const long parts = max(1, min(wanted, of.pixels() / most_pixels));
    const long size = of.groups * of.output_channels * of.input_channels * of.taps();
    const Scratch partial((parts - 1) * size, Scratch::shared_slot);
    if (!partial.data()) return out_of_memory;

    const Status status = parallel_with_scratch(work, floats, [&](int thread, int threads, float* scratch) {
      const Range own = share(parts * tasks, thread, threads);
      for (long index = own.begin; index < own.end; ++index) {
        const long part = index / tasks, task = index % tasks;
        const long channel = task % channel_blocks * channel_block;
        const long column = task / channel_blocks % panels * block_columns;
        compute(part ? partial.data() + (part - 1) * size : of.filters.data, scratch, task / channel_blocks / panels,
                share(of.pixels(), part, parts), {channel, min(channel + channel_block, of.input_channels)},
                {column, min(column + block_columns, of.output_channels)});
      }
    });
    if (parts > 1) add_parts(partial.data(), parts - 1, size);
    return status;
  }

 private:
  static constexpr long most_pixels = 2 * longest_chain;
  static constexpr long block_columns = 64;  // that share one copy of the patches
  static constexpr long runs_in_a_sum = 32;  // a sum over a million pixels keeps its precision only as a sum of sums

  CE_INLINE void add_parts(const float* parts, long count, long size) const {
    parallel(true, [&](int thread, int threads) {
      const Range own = share(size, thread, threads, lanes);
      for (long i = own.begin; i < own.end; i += lanes) {
        const FirstLanes some(own.end - i);
        Vec sum = some.load(of.filters.data + i);
        for (long part = 0; part < count; ++part) sum += some.load(parts + part * size + i);
        some.store(of.filters.data + i, sum);
      }
    });
  }

  __attribute__((noinline)) void compute(float* result, float* scratch, long group, Range pixels, Range channels,
                                         Range columns) const {
    float *const earlier = scratch, *const sums = earlier + term_floats * block_columns;
    float* const panel = sums + term_floats * block_columns;
    int *const terms = (int*)(panel + most_pixels * panel_columns), *const offsets = terms + term_floats;
    float* const staged = (float*)(offsets + most_pixels);
    const long count = columns.size(), stride = round_up(count, lanes), rows = channels.size() * of.taps();
    float* gradients[most_pixels];
    Lookahead nothing;
    Tile tile;
    long runs = 0;
    if (pixels.size() == 0) clear(sums, rows * stride);
    for (long start = pixels.begin, depth; start < pixels.end; start += depth, ++runs) {
      if (runs == runs_in_a_sum) clear(earlier, rows * stride);
      if (runs && runs % runs_in_a_sum == 0) carry_over(earlier, sums, rows * stride);
      depth = min(patches.end_of_run(start), pixels.end) - start;
      auto cursor = patches.stage(staged, terms, group, {start, start + depth}, channels, false);
      const float *first = nullptr, *patch;
      for (long k = 0; k < depth; ++k) {
        cursor.next(patch, gradients[k]);
        if (k == 0) first = patch;
        offsets[k] = patch - first;
      }
      for (long column = 0; column < count; column += panel_columns) {
        const long width = panel_width(count - column);
        const FirstLanes last(count - column - (width - lanes));
        for (long k = 0; k < depth; ++k) {
          const float* gradient = gradients[k] + columns.begin + column;
          for (long v = 0; v < width - lanes; v += lanes) store(panel + k * width + v, load(gradient + v));
          store(panel + (k + 1) * width - lanes, last.load(gradient + width - lanes));
        }
        for (long row = 0; row < rows; row += tile_rows) {
          CE_UNROLLED for (long r = 0; r < tile_rows; ++r) tile.rows[r] = first + terms[min(row + r, rows - 1)];
          multiply_tile(tile, {offsets, false}, depth, panel, width, nothing);
          for (long v = 0; v * lanes < width; ++v) {
            float* to = sums + row * stride + column + v * lanes;
            for (long r = 0; r < min(tile_rows, rows - row); ++r, to += stride)
              store(to, runs ? load(to) + tile.sums[r][v] : tile.sums[r][v]);
          }
        }
      }
    }
    if (runs > runs_in_a_sum) carry_over(sums, earlier, rows * stride);
    const long filter_floats = of.input_channels * of.taps();
    result += (group * of.output_channels + columns.begin) * filter_floats + channels.begin * of.taps();
    if (rows % lanes == 0) return pack(result, filter_floats, {sums, 1, stride}, count, rows);
    pack(earlier, term_floats, {sums, 1, stride}, count, rows);
    for (long column = 0; column < count; ++column, result += filter_floats) {
      const float* filter = earlier + column * term_floats;
      for (long i = 0; i < rows; i += lanes) FirstLanes(rows - i).store(result + i, load(filter + i));
    }
  }

  const ConvolutionArguments& of;
  // About 288 rows of sums: enough tiles to pay for copying the gradient's panel, and few enough for the cache.
  const long channel_block = min(of.input_channels, round_up(ceil_div(288, of.taps()), 16));
  const long term_floats = round_up(channel_block * of.taps(), 16);
  const Patches patches{of, channel_block, 16 * 1024, most_pixels};
  const long floats = 2 * term_floats * block_columns + most_pixels * panel_columns + term_floats + most_pixels +
                      patches.scratch_floats;
};

}  // namespace ce

extern "C" int ce_filter_gradient(const ce::ConvolutionArguments* of) { return ce::FilterGradient(*of).run(); }
