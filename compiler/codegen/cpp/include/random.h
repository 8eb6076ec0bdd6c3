// Uniform numbers from Threefry-2x32 with 13 rounds: the same function of (seed, stream, position) in every back end.
namespace ce {

template <class U> CE_HELPER void threefry(i64 seed, U& first, U& second) {
  constexpr int rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const u32 keys[3] = {(u32)seed, (u32)(seed >> 32), (u32)seed ^ (u32)(seed >> 32) ^ 0x1BD11BDA};
  first += keys[0];
  second += keys[1];
#pragma GCC unroll 13
  for (int done = 1; done <= 13; ++done) {
    const int rotation = rotations[(done - 1) % 8];
    first += second;
    second = (second << rotation | second >> (32 - rotation)) ^ first;
    if (done % 4 == 0) {
      first += keys[done / 4 % 3];
      second += keys[(done / 4 + 1) % 3] + done / 4;
    }
  }
}

// The draws at start + lane * step, where step is small and not negative.
template <class V> CE_HELPER V uniform(i64 seed, u32 stream, i64 start, u32 step) {
  typedef Vector<u32, width<V>> U;
  U first = (u32)start + iota<U>() * step;
  const U carry = (U)(first < (u32)start) & 1;
  U second = stream + (((u32)(start >> 32) + carry) << 20);
  threefry(seed, first, second);
  if constexpr (sizeof(Lane<V>) == 4) return convert<V>((Mask<V>)(first >> 8)) * 0x1p-24f;
  else return convert<V>((Mask<V>)(first >> 16)) * 0x1p-16 + convert<V>((Mask<V>)(first & 0xffff)) * 0x1p-32 +
              convert<V>((Mask<V>)(second >> 11)) * 0x1p-53;
}

}  // namespace ce
