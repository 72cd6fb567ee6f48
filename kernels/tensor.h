// A read-only view of a 2-D tensor as a checkpoint stores it.
#pragma once

#include <cstdint>

#include "kernels/numerics.h"

namespace turnout {

enum class Dtype {
  kF32,
  kF16,
  kBf16,
  kMxfp4,      // Two E2M1 codes a byte, low nibble first, and an exponent byte for each 32.
  kSynthetic,  // No storage: values are a hash of `seed` and the position.
};

inline constexpr int kMxfp4Group = 32;

TURNOUT_HOST_DEVICE float Mxfp4Value(int code, int exponent) {
  // Twice the eight magnitudes, a nibble each.
  const auto doubled = static_cast<float>((0xc8643210U >> (4 * (code & 7))) & 15);
  const float half_scale = exponent < 2 ? BitCast<float>(0x00200000U << exponent)
                                        : BitCast<float>(static_cast<uint32_t>(exponent - 1) << 23);
  return ((code & 8) != 0 ? -doubled : doubled) * half_scale;
}

// Element (row, col) is number `row * row_stride + col * col_stride` of `data`, so a view can be a slice,
// every other row or a transpose. An MXFP4 view has a `col_stride` of 1 and whole groups in each row.
struct TensorView {
  Dtype dtype = Dtype::kF32;
  const void* data = nullptr;
  const uint8_t* exponents = nullptr;  // kMxfp4 only.
  int rows = 0;
  int cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;
  uint64_t seed = 0;    // kSynthetic only.
  float deviation = 0;  // kSynthetic only; the mean is zero.

  TURNOUT_HOST_DEVICE int64_t Index(int row, int col) const { return row * row_stride + col * col_stride; }

  TURNOUT_HOST_DEVICE int Mxfp4Code(int64_t index) const {
    return (static_cast<const uint8_t*>(data)[index / 2] >> (4 * (index & 1))) & 15;
  }

  TURNOUT_HOST_DEVICE float At(int row, int col) const {
    const int64_t index = Index(row, col);
    switch (dtype) {
      case Dtype::kF32:
        return Load<float>(index);
      case Dtype::kF16:
        return FromF16(Load<uint16_t>(index));
      case Dtype::kBf16:
        return FromBf16(Load<uint16_t>(index));
      case Dtype::kMxfp4:
        return Mxfp4Value(Mxfp4Code(index), exponents[index / kMxfp4Group]);
      case Dtype::kSynthetic:
        return Synthesize(index);
    }
    return 0;
  }

 private:
  // Safetensors does not promise alignment.
  template <typename T>
  TURNOUT_HOST_DEVICE T Load(int64_t index) const {
    T value;
    memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
    return value;
  }

  // The sum of four uniform 16-bit numbers is close to normal, with a deviation of 37,837.
  TURNOUT_HOST_DEVICE float Synthesize(int64_t index) const {
    const uint64_t bits = MixBits(seed + 0x9e3779b97f4a7c15 * static_cast<uint64_t>(index));
    const uint64_t pairs = (bits & 0x0000ffff0000ffff) + ((bits >> 16) & 0x0000ffff0000ffff);
    const int sum = static_cast<int>((pairs & 0xffffffff) + (pairs >> 32)) - 2 * 65535;
    return RoundToBf16(static_cast<float>(sum) * (deviation / 37837));
  }
};

}  // namespace turnout
