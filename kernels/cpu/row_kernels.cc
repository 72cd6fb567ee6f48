// Arithmetic on single rows. The plain loops are left to the compiler to vectorise: with contraction off,
// their bodies and tails round alike.
#include <cmath>
#include <memory>

#include "kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/row_kernels.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace turnout::cpu::HWY_NAMESPACE {
namespace {

// x * sigmoid(slope * x).
HWY_INLINE F32 Swish(F32 x, float slope) {
  const F32 exponent = hn::Min(hn::Mul(x, hn::Set(kF32, -slope * kLog2E)), hn::Set(kF32, 126));
  return hn::Div(x, hn::Add(hn::Set(kF32, 1), Exp2(exponent)));
}

class TargetRowKernels final : public RowKernels {
 public:
  const char* InstructionSet() const override { return hwy::TargetName(HWY_TARGET); }

  void Normalize(std::span<const float> in, const float* weight, float epsilon, float* out) const override {
    F32 squares = hn::Zero(kF32);
    for (size_t i = 0; i < in.size(); i += kLanes) {
      const F32 x =
          i + kLanes <= in.size() ? hn::LoadU(kF32, &in[i]) : hn::LoadN(kF32, &in[i], in.size() - i);
      squares = hn::MulAdd(x, x, squares);
    }
    const float inverse =
        1 / std::sqrt(hn::ReduceSum(kF32, squares) / static_cast<float>(in.size()) + epsilon);
    for (size_t i = 0; i < in.size(); ++i) out[i] = in[i] * inverse * weight[i];
  }

  void Rotate(std::span<const float> angles, float* head) const override {
    const size_t half = angles.size() / 2;
    for (size_t i = 0; i < half; ++i) {
      const float x = head[i];
      const float y = head[half + i];
      const float cosine = angles[i];
      const float sine = angles[half + i];
      head[i] = x * cosine - y * sine;
      head[half + i] = y * cosine + x * sine;
    }
  }

  void AddScaled(std::span<const float> in, float scale, float* out) const override {
    for (size_t i = 0; i < in.size(); ++i) out[i] += scale * in[i];
  }

  void AddScaled(std::span<const uint16_t> in_bf16, float scale, float* out) const override {
    for (size_t i = 0; i < in_bf16.size(); ++i) out[i] += scale * FromBf16(in_bf16[i]);
  }

  void Narrow(std::span<const float> in, uint16_t* out_bf16) const override {
    for (size_t i = 0; i < in.size(); ++i) out_bf16[i] = ToBf16(in[i]);
  }

  void Widen(std::span<const uint16_t> in_bf16, float* out) const override {
    for (size_t i = 0; i < in_bf16.size(); ++i) out[i] = FromBf16(in_bf16[i]);
  }

  void Activate(Activation activation, float limit, float* gate_up) const override {
    constexpr int kGates = kStripColumns / 2;
    for (int i = 0; i < kGates; i += kLanes) {
      F32 gate = hn::LoadU(kF32, gate_up + i);
      F32 up = hn::LoadU(kF32, gate_up + kGates + i);
      float slope = 1;
      if (activation == Activation::kClampedSwiGlu) {
        const F32 bound = hn::Set(kF32, limit);
        gate = hn::Min(gate, bound);
        up = hn::Add(hn::Clamp(up, hn::Neg(bound), bound), hn::Set(kF32, 1));
        slope = 1.702F;
      }
      hn::StoreU(hn::Mul(Swish(gate, slope), up), kF32, gate_up + i);
    }
  }
};

std::unique_ptr<RowKernels> MakeRowKernels() { return std::make_unique<TargetRowKernels>(); }

}  // namespace
}  // namespace turnout::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace turnout::cpu {

HWY_EXPORT(MakeRowKernels);

std::unique_ptr<RowKernels> BestRowKernels() { return HWY_DYNAMIC_DISPATCH(MakeRowKernels)(); }

}  // namespace turnout::cpu
#endif
