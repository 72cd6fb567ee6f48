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

template <typename Format>
class FormatKernels final : public MatrixKernels {
  using Weights = Format::Weights;
  using Operand = Format::Operand;
  static_assert(sizeof(Operand) <= kMaxOperandGroupBytes);
  static constexpr int kGroupBytes = sizeof(Weights);

 public:
  MatrixLayout Layout() const override {
    return {kPanelColumns, kGroupBytes, sizeof(Operand), Format::kTileRows};
  }

  void Pack(const SourceRow* sources, int groups, std::byte* panel) const override {
    auto* weights = reinterpret_cast<Weights*>(panel);
    for (int group = 0; group < groups; ++group) Format::Pack(sources, group * kWeightGroup, weights[group]);
  }

  void UnpackColumn(const std::byte* panel, int column, std::span<float> values) const override {
    const auto* weights = reinterpret_cast<const Weights*>(panel);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = Format::Value(weights[i / kWeightGroup], column, i % kWeightGroup);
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

  // A panel comes from memory once and from the cache for each further tile. So that memory is never idle,
  // each of a panel's tiles fetches an equal part of the next panel.
  void Multiply(const StripProduct& product) const override {
    const int rows = product.operands.size();
    const int tiles = CeilDiv(rows, Format::kTileRows);
    const int64_t panel_bytes = int64_t{kGroupBytes} * product.groups;
    const int fetch_step = CeilDiv(kGroupBytes, tiles);
    for (int p = 0; p < product.panel_count; ++p) {
      const std::byte* panel = product.panels + p * panel_bytes;
      const std::byte* next = p + 1 < product.panel_count ? panel + panel_bytes : product.next_panels;
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        const int tile_rows = CeilDiv(rows - row, tiles - tile);
        WithConstant<Format::kTileRows>(tile_rows, [&](auto constant) HWY_ATTR {
          MultiplyTile<constant>(reinterpret_cast<const Weights*>(panel), product.groups,
                                 &product.operands[row],
                                 product.out + row * kStripColumns + p * kPanelColumns,
                                 next + tile * fetch_step * product.groups, fetch_step);
        });
        row += tile_rows;
      }
    }
  }

 private:
  template <int kRows>
  static HWY_NOINLINE HWY_FLATTEN void MultiplyTile(const Weights* weights, int groups,
                                                    const std::byte* const* operands, float* out,
                                                    const std::byte* fetch, int fetch_step) {
    const Operand* rows[kRows];
    TURNOUT_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = reinterpret_cast<const Operand*>(operands[r]);
    F32 totals[kRows][kPanelVectors];
    ForTile<kRows, kPanelVectors>([&](int r, int v) HWY_ATTR { totals[r][v] = hn::Zero(kF32); });
    for (int64_t group = 0; group < groups; ++group, fetch += fetch_step) {
      for (int offset = 0; offset < fetch_step; offset += kFetchBytes) hwy::Prefetch(fetch + offset);
      Format::Accumulate(weights[group], rows, group, totals);
    }
    ForTile<kRows, kPanelVectors>(
        [&](int r, int v) HWY_ATTR { hn::StoreU(totals[r][v], kF32, out + r * kStripColumns + v * kLanes); });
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
