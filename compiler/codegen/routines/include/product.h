// The blocking and threading of a matrix product, whatever its operands look like in memory.
//
// A thread packs a block of the right operand, which then stays in its level-2 cache, and runs all of its rows past
// it. A tile needs only two bytes of the left operand a cycle, so that one is read where it lies. Threads share
// nothing that they write, and meet at no barrier.
// Needs: tile.h

namespace ce {

// Of a block. It, the next one as it is fetched, and the left operand all share the level-2 cache.
CE_OUT_OF_LINE long packed_floats() {
  static long floats = 0;
  if (!floats) floats = min(max(level_2_bytes() / 4, 128 << 10), 512 << 10) / sizeof(float);
  return floats;
}
constexpr long deepest_block = 512;
constexpr long shortest_cut_task = 128;  // in tiles; packing the block again then costs 2%

struct Block {
  long batch;
  Range rows, columns, channels;
};

struct Product {
  long batches, rows, columns;
  long channels, taps;     // a sum has channels * taps terms, at least one; blocks are cut between channels
  const float* prepacked;  // the panels of each batch, whole; null to pack them on the fly
  Epilogue epilogue;
  long batch_columns;  // how far the epilogue's constants move from one batch to the next
  long channel_block = even_block(channels, deepest_block / taps);
  long block_panels = min(max(1, packed_floats() / (channel_block * taps * panel_columns)), panels(columns));
  long fewest_panels = 2;  // in a task. It reads or stages all of its rows, however narrow it is

  // Computes `block`, and may fetch ahead for `next`, which has no channels at the end of the work.
  using Multiply = void (*)(const Product& product, float* scratch, const Block& block, const Block& next);

  CE_INLINE static long panels(long columns) { return ceil_div(columns, panel_columns); }

  // The scratch memory that `multiply_block` needs, before what the problem's `stage` does.
  CE_INLINE long block_floats() const {
    return round_up(channel_block * taps, lanes) + channel_block * taps * block_panels * panel_columns;
  }

  CE_INLINE const float* prepacked_panels(const Block& block) const {
    return prepacked + (block.batch * round_up(columns, lanes) + block.columns.begin) * channels * taps;
  }

  __attribute__((noinline)) Lookahead prepacked_lookahead(const Block& block) const {
    const long width = panel_width(block.columns.size());
    const float* start = prepacked_panels(block) + block.channels.begin * taps * width;
    const long length = block.channels.size() * taps * width;
    return {{start, channels * taps * panel_columns, 1}, panels(block.columns.size()), length};
  }

  // Only the last block of channels finishes the sums.
  __attribute__((noinline)) Epilogue epilogue_of(const Block& block) const {
    Epilogue own = block.channels.end == channels ? epilogue : Epilogue{nullptr, nullptr, 0, epilogue.ahead};
    if (own.scale) own.scale += block.batch * batch_columns;
    if (own.shift) own.shift += block.batch * batch_columns;
    return own;
  }

  __attribute__((noinline)) Status run(long scratch_floats, Multiply multiply) const {
    const double work = double(batches * rows) * columns * channels * taps;
    const long threads = work > work_worth_threads ? max_threads() : 1;
    const long down = choose_strips(threads), across = panels(columns);
    // A task is a run of panels of one strip of rows. The last runs of a share are short, so that threads end together.
    const auto length = [&](long first, long left) {
      const long in_strip = across - first % across;
      const long tapered = threads > 1 && left <= in_strip ? max(ceil_div(left, 2), fewest_panels) : left;
      return min(tapered, even_block(min(left, in_strip), block_panels));
    };
    Tasks tasks(batches * down * across, threads);
    return parallel_with_scratch(work, scratch_floats, [&](int thread, int threads, float* scratch) {
      for (Tasks::Worker worker{tasks, thread, threads}; worker.next_run(length);) {
        const long after = worker.task + worker.count;
        const Block first = first_block(down, worker.task, worker.count);
        const Block later = after < worker.end ? first_block(down, after, length(after, worker.end - after)) : Block{};
        for (Block block = first, next; block.channels.begin < channels; block = next) {
          next = block;
          next.channels = {block.channels.end, min(block.channels.end + channel_block, channels)};
          multiply(*this, scratch, block, block.channels.end < channels ? next : later);
        }
      }
    });
  }

 private:
  __attribute__((noinline)) Block first_block(long down, long task, long count) const {
    const long strip = task / panels(columns), column = task % panels(columns) * panel_columns;
    return {strip / down, share(rows, strip % down, down, tile_rows),
            {column, min(column + count * panel_columns, columns)}, {0, min(channel_block, channels)}};
  }

  // Threads that split the rows each pack the same panels, and those that split the columns each read the same rows.
  // Costs are in tiles: packing a panel takes as long as about three, and fetching a tile's rows a sixth of one.
  __attribute__((noinline)) long choose_strips(long threads) const {
    const long tiles = ceil_div(rows, tile_rows);
    long best = 1;
    double least = __builtin_inf();
    for (long across = 1; across <= min(threads, panels(columns)); ++across) {
      for (long down = 1; down <= min(threads / across, tiles); ++down) {
        const double own_tiles = ceil_div(tiles, down);
        const double own_columns = min(ceil_div(panels(columns), across) * panel_columns, columns);
        const double own_panels = own_columns / panel_columns;
        const double rounds = ceil_div(batches * down * across, threads);
        const double cost = rounds * (own_tiles * own_panels + 3 * own_panels + own_tiles / 6);
        if (cost < least) least = cost, best = down;
      }
    }
    // Very long strips are cut as well, so that a thread that is done can help another.
    return threads > 1 ? best * max(1, min(tiles / best / shortest_cut_task, 8)) : best;
  }
};

// The usual way to compute a block. A Problem derives from Product, and has:
//   long end_of_part(long row)                        rows are staged a part at a time
//   void pack_right(float* to, Block)                 panels, as pack_panels makes them
//   Lookahead right_lookahead(Block)                  what pack_right will read
//   Lookahead left_lookahead(Block)                   the left operand of the rows after these
//   Cursor stage(float* scratch, int* offsets, Block) the left operand of one part
//   Cursor::consecutive                               as in Terms
//   Cursor::next(const float*& left, float*& output)  the bases of one row after another
template <class Problem>
void multiply_block(const Product& product, float* scratch, const Block& block, const Block& next) {
  const Problem& problem = static_cast<const Problem&>(product);
  int* const offsets = (int*)scratch;
  float* const packed = scratch + round_up(problem.channel_block * problem.taps, lanes);
  const long depth = block.channels.size() * problem.taps, end_column = block.columns.end;
  const float* panels = packed;
  long panel_depth = depth, first_term = 0;
  if (problem.prepacked) {
    panels = problem.prepacked_panels(block);
    panel_depth = problem.channels * problem.taps;
    first_term = block.channels.begin * problem.taps;
  } else {
    problem.pack_right(packed, block);
  }
  Lookahead lookahead = problem.prepacked ? problem.prepacked_lookahead(next) : problem.right_lookahead(next);
  const long tiles = ceil_div(block.rows.size(), tile_rows) * Product::panels(block.columns.size());
  lookahead.spread_over(tiles * ceil_div(depth, longest_chain));
  const Epilogue epilogue = problem.epilogue_of(block);

  Tile tile;
  float* outputs[tile_rows];
  for (Block part = block; part.rows.begin < block.rows.end; part.rows.begin = part.rows.end) {
    part.rows.end = min(problem.end_of_part(part.rows.begin), block.rows.end);
    auto cursor = problem.stage(scratch + problem.block_floats(), offsets, part);
    Lookahead left = part.rows.end < block.rows.end ? problem.left_lookahead(part) : Lookahead{};
    left.spread_over(ceil_div(part.rows.size(), tile_rows));
    for (long row = part.rows.begin; row < part.rows.end; row += tile_rows) {
      const long count = min(tile_rows, part.rows.end - row);
      for (long r = 0; r < count; ++r) cursor.next(tile.rows[r], outputs[r]);
      for (long r = count; r < tile_rows; ++r) tile.rows[r] = tile.rows[0];
      left.step();
      const float* panel = panels;
      for (long column = block.columns.begin; column < end_column; column += panel_columns) {
        const long width = panel_width(end_column - column);
        multiply_tile(tile, {offsets, cursor.consecutive}, depth, panel + first_term * width, width, lookahead);
        store_tile(tile, outputs, count, column, min(width, end_column - column), block.channels.begin > 0, epilogue);
        panel += panel_depth * panel_columns;
      }
      for (long r = 0; epilogue.activation && r < count; ++r)
        epilogue.activate(outputs[r] + block.columns.begin, 1, 0, block.columns.size());
    }
  }
}

}  // namespace ce
