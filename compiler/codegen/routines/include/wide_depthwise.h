// Any depthwise convolution, and fastest with filters five or seven wide.
// Needs: bottleneck.h

extern "C" int ce_wide_depthwise(const ce::DepthwiseArguments* of) {
  using ce::Channelwise;
  const long taps = of->depthwise.across.taps, stride = of->depthwise.across.stride;
  if (taps == 5 && stride == 1) return ce::run_depthwise(*of, &Channelwise::slide<5, 1>);
  if (taps == 5 && stride == 2) return ce::run_depthwise(*of, &Channelwise::slide<5, 2>);
  if (taps == 7 && stride == 1) return ce::run_depthwise(*of, &Channelwise::slide<7, 1>);
  return ce::run_depthwise(*of, nullptr);
}
