#include "kernels/cpu/packed_matrix.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace turnout::cpu {
namespace {

absl::Status Validate(const MatrixSource& source) {
  if (source.parts.empty() || source.parts[0].empty())
    return absl::InvalidArgumentError("a matrix has no parts");
  for (const std::vector<TensorView>& parts : source.parts) {
    int rows = 0;
    for (const TensorView& view : parts) {
      if (view.cols != source.cols()) {
        return absl::InvalidArgumentError(
            absl::StrCat("a matrix has parts of ", source.cols(), " and of ", view.cols, " columns"));
      }
      rows += view.rows;
    }
    if (rows != source.rows()) {
      return absl::InvalidArgumentError(absl::StrCat("experts have ", source.rows(), " and ", rows, " rows"));
    }
    if (source.gated && (parts.size() != 2 || parts[0].rows != parts[1].rows)) {
      return absl::InvalidArgumentError("a gated matrix needs two parts of equal height");
    }
  }
  return absl::OkStatus();
}

// Has no view if the column is padding.
SourceRow SourceOf(const std::vector<TensorView>& parts, bool gated, int column) {
  if (gated) {
    constexpr int kGates = PackedMatrix::kStripGates;
    const int row = column / kStripColumns * kGates + column % kGates;
    return row < parts[0].rows ? SourceRow{&parts[column / kGates % 2], row} : SourceRow{};
  }
  for (const TensorView& view : parts) {
    if (column < view.rows) return {&view, column};
    column -= view.rows;
  }
  return {};
}

}  // namespace

absl::StatusOr<std::unique_ptr<PackedMatrix>> PackedMatrix::Pack(const MatrixSource& source,
                                                                 HugePageArena& arena, ThreadPool& pool) {
  RETURN_IF_ERROR(Validate(source));
  auto packed = std::make_unique<PackedMatrix>();
  packed->kernels_ = BestMatrixKernels(source.format);
  const MatrixLayout layout = packed->layout_ = packed->kernels_->Layout();
  packed->count_ = source.count();
  packed->inputs_ = source.cols();
  packed->outputs_ = source.rows();
  const int columns = RoundUp(source.rows(), source.gated ? kStripColumns : layout.panel_columns);
  const int panels = packed->panels_each_ = columns / layout.panel_columns;
  packed->strip_panels_ = kStripColumns / layout.panel_columns;
  packed->panels_ = {.count = int64_t{source.count()} * panels,
                     .groups = CeilDiv(source.cols(), kWeightGroup)};
  ASSIGN_OR_RETURN(packed->memory_, arena.Allocate(packed->kernels_->Bytes(packed->panels_)));
  packed->panels_.memory = packed->memory_.get();
  pool.Run(source.count() * panels, [&](int panel, int /*thread*/) {
    const int matrix = panel / panels;
    const int first = panel % panels * layout.panel_columns;
    SourceRow sources[kStripColumns];
    for (int column = 0; column < layout.panel_columns; ++column) {
      sources[column] = SourceOf(source.parts[matrix], source.gated, first + column);
    }
    packed->kernels_->Pack(sources, packed->panels_, panel);
  });
  return packed;
}

void PackedMatrix::Multiply(int matrix, int strip, std::span<const std::byte* const> operands, float* out,
                            int64_t next_panel) const {
  const int64_t first = FirstPanel(matrix, strip);
  const int64_t end = std::min(FirstPanel(matrix, strip + 1), FirstPanel(matrix + 1, 0));
  kernels_->Multiply(panels_, {first, static_cast<int>(end - first), next_panel, operands, out});
}

}  // namespace turnout::cpu
