// Any depthwise convolution, and fastest with filters five or seven wide.
// Needs: channelwise.h

extern "C" int ce_wide_depthwise(const ce::ConvolutionArguments* of) {
  using ce::Channelwise;
  const long taps = of->across.taps, stride = of->across.stride;
  if (taps == 5 && stride == 1) return Channelwise::convolve(*of, &Channelwise::slide<5, 1>);
  if (taps == 5 && stride == 2) return Channelwise::convolve(*of, &Channelwise::slide<5, 2>);
  if (taps == 7 && stride == 1) return Channelwise::convolve(*of, &Channelwise::slide<7, 1>);
  return Channelwise::convolve(*of, nullptr);
}
