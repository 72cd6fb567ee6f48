// The matrix product, written once around the weight formats.
#include <algorithm>
#include <memory>

#include "kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matrix_kernels.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "kernels/cpu/weight_formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace turnout::cpu::HWY_NAMESPACE {
namespace {

// Widening a panel pays from four tiles on, and changes no bit of the result.
using Wide = LowBitFormat<WideCodes>;
constexpr int kMinWideRows = 4 * Wide::kTileRows;
constexpr int kMaxWideGroups = 128;

// Also prefetches kFetchStep bytes of `fetch` for each group.
template <typename Format, int kRows, int kFetchStep>
HWY_NOINLINE HWY_FLATTEN void MultiplyTile(const typename Format::Group& first_group, int groups,
                                           const std::byte* const* operands, float* out,
                                           const uint8_t* fetch) {
  using Operand = Format::Operand;
  const Operand* rows[kRows];
  TURNOUT_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = reinterpret_cast<const Operand*>(operands[r]);
  F32 totals[kRows][kPanelVectors];
  ForTile<kRows, kPanelVectors>([&](int r, int v) HWY_ATTR { totals[r][v] = hn::Zero(kF32); });
  auto weights = first_group;
  for (int64_t group = 0; group < groups; ++group, weights.Advance()) {
    // Shorter tiles wait for memory all the time, and the hardware's prefetcher serves them better.
    if constexpr (kRows > 2) {
      TURNOUT_UNROLL
      for (int i = 0; i < kFetchStep; i += kFetchBytes) hwy::Prefetch(fetch + group * kFetchStep + i);
    }
    Format::Accumulate(weights, rows, group, totals);
  }
  ForTile<kRows, kPanelVectors>(
      [&](int r, int v) HWY_ATTR { hn::StoreU(totals[r][v], kF32, out + r * kStripColumns + v * kLanes); });
}

// A panel comes from memory for its first tile and from the cache for the others. So that memory is not idle
// meanwhile, each tile fetches a plane of the next panel.
template <typename Format, typename NextGroup>
void MultiplyPanel(const typename Format::Group& weights, int groups,
                   std::span<const std::byte* const> operands, float* out, const NextGroup& next) {
  const bool one_tile = operands.size() <= Format::kTileRows;
  ForEachTile<Format::kTileRows>(operands.size(), [&](int tile, int row, auto rows) HWY_ATTR {
    MultiplyTile<Format, rows, NextGroup::kStepBytes>(weights, groups, &operands[row],
                                                      out + row * kStripColumns,
                                                      one_tile ? weights.Plane(0) : next.Plane(tile));
  });
}

template <typename Format>
class FormatKernels final : public MatrixKernels {
  using Group = Format::Group;
  using Operand = Format::Operand;
  static_assert(sizeof(Operand) <= kMaxOperandGroupBytes);

 public:
  MatrixLayout Layout() const override { return {kPanelColumns, sizeof(Operand), Format::kTileRows}; }

  int64_t Bytes(const Panels& panels) const override { return Group::Bytes(panels.count * panels.groups); }

  void Pack(const SourceRow* sources, const Panels& panels, int64_t panel) const override {
    Group weights(panels, panel);
    for (int group = 0; group < panels.groups; ++group, weights.Advance())
      Format::Pack(sources, group * kWeightGroup, weights);
  }

  void Unpack(const Panels& panels, int64_t column, std::span<float> values) const override {
    Group weights(panels, column / kPanelColumns);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = Format::Value(weights, column % kPanelColumns, i % kWeightGroup);
      if (i % kWeightGroup == kWeightGroup - 1) weights.Advance();
    }
  }

  void MakeOperand(std::span<const float> values, std::byte* operand) const override {
    auto* groups = reinterpret_cast<Operand*>(operand);
    for (; values.size() >= kWeightGroup; values = values.subspan(kWeightGroup)) {
      Format::Encode(values.data(), *groups++);
    }
    if (values.empty()) return;
    float padded[kWeightGroup] = {};
    std::ranges::copy(values, padded);
    Format::Encode(padded, *groups);
  }

  void Multiply(const Panels& panels, const StripProduct& product) const override {
    for (int p = 0; p < product.panel_count; ++p) {
      Group weights(panels, product.first_panel + p);
      const Group next(panels,
                       p + 1 < product.panel_count ? product.first_panel + p + 1 : product.next_panel);
      float* out = product.out + p * kPanelColumns;
      if constexpr (Format::kWidens) {
        if (product.operands.size() >= kMinWideRows && panels.groups <= kMaxWideGroups) {
          HWY_ALIGN std::byte memory[Wide::Group::Bytes(kMaxWideGroups)];
          const Wide::Group first({memory, 1, panels.groups}, 0);
          Wide::Group wide = first;
          for (int group = 0; group < panels.groups; ++group, weights.Advance(), wide.Advance())
            Format::Widen(weights, wide);
          MultiplyPanel<Wide>(first, panels.groups, product.operands, out, next);
          continue;
        }
      }
      MultiplyPanel<Format>(weights, panels.groups, product.operands, out, next);
    }
  }
};

std::unique_ptr<MatrixKernels> MakeMatrixKernels(WeightFormat format) {
  switch (format) {
    case WeightFormat::kBf16:
      return std::make_unique<FormatKernels<Bf16Format>>();
    case WeightFormat::kInt8:
      return std::make_unique<FormatKernels<LowBitFormat<Int8Codes>>>();
    case WeightFormat::kInt4:
      return std::make_unique<FormatKernels<LowBitFormat<Int4Codes>>>();
    case WeightFormat::kMxfp4:
      return std::make_unique<FormatKernels<LowBitFormat<Mxfp4Codes>>>();
  }
  return nullptr;
}

}  // namespace
}  // namespace turnout::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace turnout::cpu {

HWY_EXPORT(MakeMatrixKernels);

std::unique_ptr<MatrixKernels> BestMatrixKernels(WeightFormat format) {
  return HWY_DYNAMIC_DISPATCH(MakeMatrixKernels)(format);
}

}  // namespace turnout::cpu
#endif
