// Scalar conversions and hashing that every back end shares, on the host and on the device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TURNOUT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TURNOUT_HOST_DEVICE inline
#endif

namespace turnout {

template <typename To, typename From>
TURNOUT_HOST_DEVICE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename T>
TURNOUT_HOST_DEVICE constexpr T CeilDiv(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
TURNOUT_HOST_DEVICE constexpr T RoundUp(T value, int multiple) {
  return CeilDiv(value, multiple) * multiple;
}

TURNOUT_HOST_DEVICE float FromBf16(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
TURNOUT_HOST_DEVICE uint16_t ToBf16(float value) {
  const auto bits = BitCast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fff;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

TURNOUT_HOST_DEVICE float RoundToBf16(float value) { return FromBf16(ToBf16(value)); }

TURNOUT_HOST_DEVICE float FromF16(uint16_t bits) {
  const uint32_t magnitude = uint32_t{bits & 0x7fffU} << 13;
  // The multiplication moves the exponent from one bias to the other, and normalises subnormals.
  const float value = (bits & 0x7c00) == 0x7c00 ? BitCast<float>(magnitude | 0x7f800000)
                                                : BitCast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000) != 0 ? -value : value;
}

// SplitMix64's finaliser: each input bit affects every output bit.
TURNOUT_HOST_DEVICE constexpr uint64_t MixBits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

TURNOUT_HOST_DEVICE constexpr uint64_t HashPair(uint64_t a, uint64_t b) {
  return MixBits(MixBits(a + 0x9e3779b97f4a7c15) ^ b);
}

}  // namespace turnout
