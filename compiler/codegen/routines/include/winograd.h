// 3x3 convolutions of stride 1 by Winograd's F(2x2, 3x3): 16 products for a square of four outputs, in place of 36.
//
// Its sums are nine times shorter than the direct ones, which makes up for the rounding in its transforms. Larger
// squares would be faster still, but their error is several times eager's. In the two cases where it would not agree
// with eager, which `Evidence` detects, the convolution is computed again directly.
// Needs: direct.h

namespace ce {

constexpr long winograd_channels = 64;
constexpr long winograd_columns = 64;   // they share one transform of the inputs, and 256 KiB of transformed filters
constexpr long winograd_chain = 32;     // with 64, the error is 1.3 times eager's
constexpr int points = 16;

struct Evidence {
  Vec not_finite{}, largest_square{};  // of the sums, as batch norm scales them and their errors
  Vec squares{}, fourth_powers{};      // of the inputs

  CE_INLINE void see_input(Vec x) {
    squares += x * x;
    fourth_powers = multiply_add(x * x, x * x, fourth_powers);
  }
  CE_INLINE void see_sum(Vec x) {
    not_finite = multiply_add(x, Vec{}, not_finite);
    largest_square = x * x > largest_square ? x * x : largest_square;
  }

  // The transforms subtract inputs, which turns an infinity into NaN. And where a few inputs dwarf the rest, a direct
  // sum has few terms to round, so our error reaches three times eager's: that matters once it is above 1e-5.
  CE_INLINE bool agrees_with_eager(float inputs, long channels) const {
    constexpr float large = 16, spiky = 24;  // the kurtosis of relu's outputs is 6, and 60 if one in twenty is not zero
    const float mean_square = sum_of_lanes(squares) / inputs;
    const bool is_even = sum_of_lanes(fourth_powers) / inputs < spiky * mean_square * mean_square;
    const bool is_small = sum_of_lanes(largest_square > large * large ? splat(1) : Vec{}) == 0;
    return sum_of_lanes(not_finite) == 0 && (is_even || is_small || channels > 256);
  }
};

struct Winograd : FilterProduct {
  long squares_down = ceil_div(of.down.outputs, 2), squares_across = ceil_div(of.across.outputs, 2);
  mutable bool agrees = true;

  // Scratch memory, in this order. The odd line keeps the 16 streams of a transform in different cache sets.
  static constexpr long filter_stride = winograd_channels * panel_columns + 16;
  static constexpr long input_stride = tile_rows * winograd_channels + 16;
  static constexpr long packed_channels = 16, packed_floats = packed_channels * 9 * panel_columns;
  static constexpr long panel_floats = points * filter_stride;
  static constexpr long all_filters = winograd_columns / panel_columns * panel_floats;
  static constexpr long scratch_floats = all_filters + points * input_stride + packed_floats;

  CE_INLINE static Block panel_of(Block block, long column) {
    block.columns = {column, min(column + panel_columns, block.columns.end)};
    return block;
  }

  struct Square {
    long image, row, column;
  };

  // to[point][channel][column] = G g G^T
  __attribute__((noinline)) void transform_filters(float* to, float* packed, const Block& block, long width) const {
    for (Block part = block; part.channels.begin < block.channels.end; part.channels.begin = part.channels.end) {
      part.channels.end = min(part.channels.begin + packed_channels, block.channels.end);
      const float* from = packed;
      if (prepacked) from = prepacked_panels(part) + part.channels.begin * 9 * width;
      else pack_right(packed, part);
      const long step = flipped ? -width : width;
      if (flipped) from += 8 * width;
      for (long channel = 0; channel < part.channels.size(); ++channel, from += 8 * width) {
        for (long v = 0; v < width; v += lanes, from += lanes, to += lanes) {
          Vec half[4][3];
          CE_UNROLLED for (int x = 0; x < 3; ++x) {
            const Vec top = load(from + x * step), middle = load(from + (3 + x) * step);
            const Vec bottom = load(from + (6 + x) * step), ends = top + bottom;
            half[0][x] = top;
            half[1][x] = (ends + middle) * 0.5f;
            half[2][x] = (ends - middle) * 0.5f;
            half[3][x] = bottom;
          }
          CE_UNROLLED for (int y = 0; y < 4; ++y) {
            const Vec ends = half[y][0] + half[y][2];
            store(to + (4 * y + 0) * filter_stride, half[y][0]);
            store(to + (4 * y + 1) * filter_stride, (ends + half[y][1]) * 0.5f);
            store(to + (4 * y + 2) * filter_stride, (ends - half[y][1]) * 0.5f);
            store(to + (4 * y + 3) * filter_stride, half[y][2]);
          }
        }
      }
    }
  }

  // to[point][channel] = B^T d B
  __attribute__((noinline)) void transform_inputs(float* to, const Block& block, const Square& square,
                                                  Evidence& seen) const {
    alignas(64) static const float padding[winograd_channels] = {};
    const long top = square.row - of.down.padding, left = square.column - of.across.padding;
    const float* corner = of.input.at(square.image, block.batch * channels + block.channels.begin, top, left);
    const float* pixels[4][4];
    for (long y = 0; y < 4; ++y) {
      const bool row_exists = (unsigned long)(top + y) < (unsigned long)of.down.inputs;
      CE_UNROLLED for (long x = 0; x < 4; ++x) {
        const bool exists = row_exists & ((unsigned long)(left + x) < (unsigned long)of.across.inputs);
        pixels[y][x] = exists ? corner + y * of.input.row_stride + x * of.input.column_stride : padding;
      }
    }
    const long count = block.channels.size(), ahead = 2 * of.input.row_stride;
    Evidence evidence = seen;
    for (long channel = 0; channel < count; channel += lanes, to += lanes) {
      const FirstLanes part(count - channel);
      CE_UNROLLED for (int x = 0; x < 4; ++x) __builtin_prefetch(pixels[2 + x / 2][1 + x % 2] + channel + ahead, 0, 2);
      Vec half[4][4];
      CE_UNROLLED for (int x = 0; x < 4; ++x) {
        const Vec second = part.load(pixels[1][x] + channel), third = part.load(pixels[2][x] + channel);
        if (x == 1 || x == 2) evidence.see_input(second), evidence.see_input(third);
        half[0][x] = part.load(pixels[0][x] + channel) - third;
        half[1][x] = second + third;
        half[2][x] = third - second;
        half[3][x] = second - part.load(pixels[3][x] + channel);
      }
      CE_UNROLLED for (int y = 0; y < 4; ++y) {
        store(to + (4 * y + 0) * input_stride, half[y][0] - half[y][2]);
        store(to + (4 * y + 1) * input_stride, half[y][1] + half[y][2]);
        store(to + (4 * y + 2) * input_stride, half[y][2] - half[y][1]);
        store(to + (4 * y + 3) * input_stride, half[y][1] - half[y][3]);
      }
    }
    seen = evidence;
  }

  // Writes A^T m A for row r of the tiles.
  __attribute__((noinline)) void transform_sums(const Tile* tiles, long r, const Block& block, const Square& square,
                                                const Epilogue& epilogue, Evidence& seen) const {
    float* const corner = of.output.at(square.image, block.batch * columns, square.row, square.column);
    const long rows = min(2, of.down.outputs - square.row), pixels = min(2, of.across.outputs - square.column);
    const long row_stride = of.output.row_stride, column_stride = of.output.column_stride, end = block.columns.end;
    const bool accumulate = block.channels.begin > 0;
    const float* const scales = this->epilogue.scale ? this->epilogue.scale + block.batch * batch_columns : nullptr;
    Evidence evidence = seen;
    for (long v = 0, column = block.columns.begin; column < end; ++v, column += lanes) {
      const FirstLanes part(end - column);
      const ColumnEpilogue finish(epilogue, column, part);
      const Vec scale = scales ? part.load(scales + column) : splat(1);
      Vec half[2][4];
      CE_UNROLLED for (int x = 0; x < 4; ++x) {
        const Vec second = tiles[4 + x].sums[r][v], third = tiles[8 + x].sums[r][v];
        half[0][x] = tiles[x].sums[r][v] + (second + third);
        half[1][x] = (second - third) - tiles[12 + x].sums[r][v];
      }
      CE_UNROLLED for (int y = 0; y < 2; ++y) {
        const Vec sums[2] = {half[y][0] + (half[y][1] + half[y][2]), (half[y][1] - half[y][2]) - half[y][3]};
        CE_UNROLLED for (int x = 0; x < 2; ++x) {
          if (y >= rows || x >= pixels) continue;
          float* to = corner + y * row_stride + x * column_stride + column;
          evidence.see_sum(sums[x] * scale);
          finish.store(to, accumulate ? sums[x] + part.load(to) : sums[x]);
        }
      }
    }
    seen = evidence;
    for (long y = 0; y < rows; ++y)
      epilogue.activate(corner + y * row_stride + block.columns.begin, pixels, column_stride, block.columns.size());
  }

  // A block's rows are squares.
  static void multiply(const Product& product, float* scratch, const Block& block, const Block& next) {
    const Winograd& self = static_cast<const Winograd&>(product);
    if (!__atomic_load_n(&self.agrees, __ATOMIC_RELAXED)) return;  // all will be computed again
    float* const inputs = scratch + all_filters;
    const long depth = block.channels.size(), begin = block.columns.begin, end = block.columns.end;
    for (long column = begin; column < end; column += panel_columns)
      self.transform_filters(scratch + (column - begin) / panel_columns * panel_floats, inputs + points * input_stride,
                             panel_of(block, column), panel_width(end - column));
    Lookahead lookahead = self.prepacked ? self.prepacked_lookahead(next) : self.right_lookahead(next);
    const long tiles_in_all = ceil_div(block.rows.size(), tile_rows) * panels(end - begin) * points;
    lookahead.spread_over(tiles_in_all * ceil_div(depth, winograd_chain));
    const Epilogue epilogue = self.epilogue_of(block);
    alignas(64) int offsets[winograd_channels];
    const Terms terms = strided_terms(offsets, depth, 1);

    Tile tiles[points];
    Square squares[tile_rows];
    const long first_row = block.rows.begin / self.squares_across;
    const long first_column = block.rows.begin % self.squares_across;
    Square at{first_row / self.squares_down, first_row % self.squares_down * 2, first_column * 2};
    Evidence evidence;
    for (long row = block.rows.begin; row < block.rows.end; row += tile_rows) {
      const long count = min(tile_rows, block.rows.end - row);
      for (long r = 0; r < count; ++r) {
        self.transform_inputs(inputs + r * winograd_channels, block, squares[r] = at, evidence);
        if ((at.column += 2) >= self.of.across.outputs) at.column = 0, at.row += 2;
        if (at.row >= self.of.down.outputs) at.row = 0, ++at.image;
      }
      for (long point = 0; point < points && (row == block.rows.begin || count < tile_rows); ++point) {
        for (long r = 0; r < tile_rows; ++r)
          tiles[point].rows[r] = inputs + point * input_stride + min(r, count - 1) * winograd_channels;
      }
      const float* filters = scratch;
      for (long column = begin; column < end; column += panel_columns) {
        for (long point = 0; point < points; ++point, filters += filter_stride)
          multiply_tile(tiles[point], terms, depth, filters, panel_width(end - column), lookahead, winograd_chain);
        const Block panel = panel_of(block, column);
        for (long r = 0; r < count; ++r) self.transform_sums(tiles, r, panel, squares[r], epilogue, evidence);
      }
    }
    if (!evidence.agrees_with_eager(4 * block.rows.size() * depth, self.channels))
      __atomic_store_n(&self.agrees, false, __ATOMIC_RELAXED);
  }
};

// With fewer squares, transforming the filters costs more than it saves. With fewer channels, the other transforms do.
constexpr long fewest_squares = 12, fewest_winograd_channels = 16;
// In a smaller image most terms of a direct sum are padding, so that its error is well below Winograd's.
constexpr long narrowest_image = 4;

CE_OUT_OF_LINE Status convolve_by_winograd_or_directly(const FilterProduct& product) {
  const ConvolutionArguments& of = product.of;
  const auto fits = [](const Axis& axis) { return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1; };
  Winograd winograd{product};
  winograd.rows = of.images * winograd.squares_down * winograd.squares_across;
  winograd.channel_block = min(round_up(even_block(product.channels, winograd_channels), lanes), winograd_channels);
  winograd.block_panels = winograd.fewest_panels = winograd_columns / panel_columns;
  winograd.epilogue.ahead = 2 * of.output.row_stride;
  if (fits(of.down) && fits(of.across) && of.input.channel_stride == 1 && winograd.rows >= fewest_squares &&
      min(of.down.outputs, of.across.outputs) >= narrowest_image &&
      2 * winograd.rows <= product.rows && min(product.channels, product.columns) >= fewest_winograd_channels) {
    const Status status = winograd.run(Winograd::scratch_floats, Winograd::multiply);
    if (status != done || winograd.agrees) return status;
  }
  return convolve_directly(product);
}

}  // namespace ce
