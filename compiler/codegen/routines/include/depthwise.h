// Any depthwise convolution, and fastest with filters three wide.
// Needs: channelwise.h

extern "C" int ce_depthwise(const ce::ConvolutionArguments* of) {
  using ce::Channelwise;
  const long taps = of->across.taps, stride = of->across.stride;
  Channelwise::Run sliding = nullptr;
  if (taps == 3 && stride <= 2) sliding = stride == 1 ? &Channelwise::slide<3, 1> : &Channelwise::slide<3, 2>;
  return Channelwise::convolve(*of, sliding);
}
