// Any depthwise convolution, and fastest with filters three wide.
// Needs: bottleneck.h

extern "C" int ce_depthwise(const ce::DepthwiseArguments* of) {
  using ce::Channelwise;
  return ce::run_depthwise(*of, [](long taps, long stride) -> Channelwise::Run {
    if (taps != 3 || stride > 2) return nullptr;
    return stride == 1 ? &Channelwise::slide<3, 1> : &Channelwise::slide<3, 2>;
  });
}
