// Any 2-D convolution, by register tiles that read the patches of the input directly.
// Needs: filters.h

namespace ce {

constexpr long staged_floats = 32 * 1024;

struct DirectConvolution : FilterProduct {
  Patches patches{of, channel_block, staged_floats, rows};

  CE_INLINE long end_of_part(long row) const { return patches.end_of_run(row); }
  CE_INLINE Lookahead left_lookahead(const Block& block) const {
    return patches.lookahead(block.batch, block.rows.end, block.channels);
  }
  CE_INLINE Patches::Cursor stage(float* scratch, int* offsets, const Block& block) const {
    return patches.stage(scratch, offsets, block.batch, block.rows, block.channels, flipped);
  }
};

CE_OUT_OF_LINE Status convolve_directly(const FilterProduct& product) {
  const DirectConvolution direct{product};
  return direct.run(direct.block_floats() + direct.patches.scratch_floats, multiply_block<DirectConvolution>);
}

}  // namespace ce
