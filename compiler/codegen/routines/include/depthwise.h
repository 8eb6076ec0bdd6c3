// Any depthwise convolution, and fastest with filters three wide.
// Needs: bottleneck.h

extern "C" int ce_depthwise(const ce::DepthwiseArguments* of) {
  using ce::Channelwise;
  const long taps = of->depthwise.across.taps, stride = of->depthwise.across.stride;
  Channelwise::Run sliding = nullptr;
  if (taps == 3 && stride <= 2) sliding = stride == 1 ? &Channelwise::slide<3, 1> : &Channelwise::slide<3, 2>;
  return ce::run_depthwise(*of, sliding);
}
