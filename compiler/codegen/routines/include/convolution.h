// Any convolution, plain or transposed, that is not depthwise.
// Needs: winograd.h

extern "C" int ce_convolution(const ce::ConvolutionArguments* of) {
  return ce::run_convolution(*of, ce::convolve_by_winograd_or_directly);
}
