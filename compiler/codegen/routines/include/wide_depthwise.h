// Any depthwise convolution, and fastest with filters five or seven wide.
// Needs: bottleneck.h

extern "C" int ce_wide_depthwise(const ce::DepthwiseArguments* of) {
  using ce::Channelwise;
  return ce::run_depthwise(*of, [](long taps, long stride) -> Channelwise::Run {
    if (taps == 5 && stride <= 2) return stride == 1 ? &Channelwise::slide<5, 1> : &Channelwise::slide<5, 2>;
    return taps == 7 && stride == 1 ? &Channelwise::slide<7, 1> : nullptr;
  });
}
