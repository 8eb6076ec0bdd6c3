// mm, addmm and bmm by register tiles.
// Needs: float_matmul.h product.h

namespace ce {

struct Matmul : Product {
  const MatmulArguments& of;
  // A transposed left operand is copied: in place, each term of a sum would be a cache miss.
  static constexpr long copied_rows = 48;
  bool copies_left = of.left.column_stride > copied_rows;
  long row_block = copies_left || channels <= 128 ? copied_rows : rows;  // long rows the CPU fetches ahead by itself

  struct Cursor {
    const float* left;
    float* output;
    long left_stride, output_stride;
    bool consecutive;
    CE_INLINE void next(const float*& left_row, float*& output_row) {
      left_row = left, output_row = output;
      left += left_stride, output += output_stride;
    }
  };

  CE_INLINE long copied_stride() const { return padded_stride(channel_block); }
  CE_INLINE long end_of_part(long row) const { return row + row_block; }

  CE_INLINE Matrix right(const Block& block) const {
    return of.right.floats(block.batch).from(block.channels.begin, block.columns.begin);
  }
  CE_INLINE void pack_right(float* to, const Block& block) const {
    pack_panels(to, right(block), block.channels.size(), block.columns.size());
  }
  CE_INLINE Lookahead right_lookahead(const Block& block) const {
    return {right(block), block.channels.size(), block.columns.size()};
  }

  CE_INLINE Lookahead left_lookahead(const Block& block) const {
    return {of.left.floats(block.batch).from(block.rows.end, block.channels.begin), row_block, block.channels.size()};
  }

  CE_INLINE Cursor stage(float* scratch, int* offsets, const Block& block) const {
    Matrix left = of.left.floats(block.batch).from(block.rows.begin, block.channels.begin);
    if (copies_left) {
      pack(scratch, copied_stride(), left, block.rows.size(), block.channels.size());
      left = {scratch, copied_stride(), 1};
    }
    const Terms terms = strided_terms(offsets, block.channels.size(), left.column_stride);
    float* output = (float*)of.output.floats(block.batch).from(block.rows.begin, 0).data;
    return {left.data, output, left.row_stride, of.output.row_stride, terms.consecutive};
  }
};

CE_OUT_OF_LINE Status tiled_matmul(const MatmulArguments& of, const Epilogue& epilogue) {
  const float* prepacked = of.prepacked ? (const float*)of.right.data : nullptr;
  Matmul matmul{{of.batches, of.rows, of.columns, of.depth, 1, prepacked, epilogue, 0}, of};
  if (matmul.copies_left) matmul.block_panels *= 3, matmul.fewest_panels = 8;  // each block makes the copy again
  return matmul.run(matmul.block_floats() + Matmul::copied_rows * matmul.copied_stride(), multiply_block<Matmul>);
}

}  // namespace ce

extern "C" int ce_matmul(const ce::MatmulArguments* of) { return ce::run_matmul(*of, ce::tiled_matmul); }
