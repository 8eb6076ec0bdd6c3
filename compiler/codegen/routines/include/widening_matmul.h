// mm, addmm and bmm whose right operand is bfloat16, float16 or int8. Sums are float32, and are rounded once, after
// the bias. The way of multiplying is chosen at each call, so a symbolic number of rows gets the right one too.
// Needs: in_place.h product.h

namespace ce {

struct WideningArguments : Matrices {
  char* bias;  // contiguous, and of the output's type; or null

  // Stores a block of finished sums, `stride` apart. `spare` has room for one row of them.
  __attribute__((noinline)) void operator()(long batch, Range rows, Range columns, float* sums, long stride,
                                            float* spare) const {
    if (bias) TypedMatrix{bias, 0, 1, output.element}.from(0, columns.begin).widen(spare, 0, 1, columns.size());
    for (float* row = sums; bias && row < sums + rows.size() * stride; row += stride)
      for (long i = 0; i < columns.size(); i += lanes) store(row + i, load(row + i) + load(spare + i));
    output[batch].from(rows.begin, columns.begin).set(sums, stride, rows.size(), columns.size());
  }
};

// Up to this many rows, reading the right operand in place beats packing it.
constexpr long most_added_rows = 4, shortest_dot = 32;

// Both operands are widened as they are packed, and then take the tiles of float32.
struct WideningTiles : Product {
  const WideningArguments& of;
  static constexpr long staged_rows = 48;
  // Between blocks of channels the sums wait in scratch memory, so a call takes no more rows than this.
  static constexpr long most_rows = 2048;

  CE_INLINE long staged_stride() const { return padded_stride(channel_block); }
  CE_INLINE long sums_stride() const { return block_panels * panel_columns; }
  CE_INLINE bool has_one_block() const { return channel_block >= channels; }
  CE_INLINE long scratch_floats() const {
    const long summed_rows = has_one_block() ? staged_rows : rows;
    return block_floats() + staged_rows * staged_stride() + (1 + summed_rows) * sums_stride();
  }

  CE_INLINE TypedMatrix right(const Block& block) const {
    return of.right[block.batch].from(block.channels.begin, block.columns.begin);
  }

  // As `pack_panels` does. `spare` has room for a vector of columns.
  CE_INLINE void pack_right(float* to, const Block& block, float* spare) const {
    const TypedMatrix from = right(block);
    const long depth = block.channels.size(), columns = block.columns.size();
    for (long column = 0; column < columns; column += panel_columns, to += depth * panel_columns) {
      const long width = panel_width(columns - column), count = min(width, columns - column);
      if (from.row_stride != 1) from.from(0, column).widen(to, width, depth, count);
      for (long i = 0; from.row_stride == 1 && i < count; i += lanes) {
        from.from(0, column + i).transposed().widen(spare, staged_stride(), min(lanes, count - i), depth);
        transpose_strip(to + i, width, spare, staged_stride(), count - i, depth);
      }
    }
  }

  CE_INLINE Matrix stage_left(float* to, const Block& block, Range part) const {
    const TypedMatrix from = of.left[block.batch].from(part.begin, block.channels.begin);
    if (from.column_stride != 1 && from.row_stride == 1) {
      from.transposed().widen(to, staged_rows, block.channels.size(), part.size());
      return {to, 1, staged_rows};
    }
    from.widen(to, staged_stride(), part.size(), block.channels.size());
    return {to, staged_stride(), 1};
  }

  static void multiply(const Product& product, float* scratch, const Block& block, const Block& next) {
    const WideningTiles& self = static_cast<const WideningTiles&>(product);
    const long depth = block.channels.size(), columns = block.columns.size(), stride = self.sums_stride();
    float *const packed = scratch + round_up(self.channel_block, lanes), *const staged = scratch + self.block_floats();
    float *const spare = staged + staged_rows * self.staged_stride(), *const all_sums = spare + stride;
    self.pack_right(packed, block, staged);
    const long steps = ceil_div(block.rows.size(), tile_rows) * panels(columns) * ceil_div(depth, longest_chain);
    Lookahead lookahead = self.right(next).lookahead(next.channels.size(), next.columns.size(), steps);
    Tile tile;
    for (long first = block.rows.begin; first < block.rows.end; first += staged_rows) {
      const Range part{first, min(first + staged_rows, block.rows.end)};
      const Matrix left = self.stage_left(staged, block, part);
      const Terms terms = strided_terms((int*)scratch, depth, left.column_stride);
      float* const sums = all_sums + (self.has_one_block() ? 0 : (first - block.rows.begin) * stride);
      for (long row = 0; row < part.size(); row += tile_rows) {
        const long count = min(tile_rows, part.size() - row);
        CE_UNROLLED for (long r = 0; r < tile_rows; ++r) tile.rows[r] = left.from(row + min(r, count - 1), 0).data;
        for (long column = 0; column < columns; column += panel_columns) {
          const long width = panel_width(columns - column);
          multiply_tile(tile, terms, depth, packed + column * depth, width, lookahead);
          for (long r = 0; r < count; ++r) {
            float* to = sums + (row + r) * stride + column;
            for (long v = 0; v * lanes < width; ++v, to += lanes)
              store(to, block.channels.begin > 0 ? load(to) + tile.sums[r][v] : tile.sums[r][v]);
          }
        }
      }
      if (block.channels.end == self.channels) self.of(block.batch, part, block.columns, sums, stride, spare);
    }
  }
};

CE_OUT_OF_LINE Status multiply_by_tiles(WideningArguments of) {
  const long slab = even_block(of.rows, WideningTiles::most_rows);
  for (long rows = of.rows; rows > 0; rows -= slab) {
    const WideningTiles tiles{{of.batches, min(slab, rows), of.columns, of.depth, 1, nullptr, {}, 0}, of};
    if (const Status status = tiles.run(tiles.scratch_floats(), WideningTiles::multiply)) return status;
    of.left.data = of.left[0].from(slab, 0).data;
    of.output.data = of.output[0].from(slab, 0).data;
  }
  return done;
}

// `element` is that of the right operand.
template <Element element>
CE_INLINE Status widening_matmul(const void* arguments) {
  WideningArguments of = *(const WideningArguments*)arguments;
  if (of.is_empty()) return done;
  of.give_empty_sums_a_term();
  const bool is_narrow = of.columns <= dotted_columns && of.left.column_stride == 1;
  const bool has_long_columns = of.right.row_stride == 1 && of.depth >= shortest_dot;
  const bool by_dots = has_long_columns && (of.rows <= most_dotted_rows || is_narrow);
  if (by_dots || (of.right.column_stride == 1 && of.rows <= most_added_rows))
    return multiply_in_place(of, thin_product_for<element>(by_dots), by_dots, of);
  return multiply_by_tiles(of);
}

}  // namespace ce
