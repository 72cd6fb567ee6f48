#include "server/cluster/expert_runner.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace turnout {

absl::StatusOr<std::unique_ptr<ExpertRunner>> ExpertRunner::Create(const Model& model) {
  const int rows = model.backend().Info().step_rows;
  ASSIGN_OR_RETURN(
      auto workspace,
      model.backend().CreateWorkspace(model.WorkspaceShapeFor({.rows = rows, .sequences = 1, .samples = 1})));
  return std::unique_ptr<ExpertRunner>(new ExpertRunner(model, rows, std::move(workspace)));
}

ExpertRunner::ExpertRunner(const Model& model, int max_rows, std::unique_ptr<Workspace> workspace)
    : model_(model), row_bytes_(RowBytes(model)), max_rows_(max_rows), workspace_(std::move(workspace)) {}

absl::Status ExpertRunner::Validate(const ExpertBatch& batch) const {
  if (batch.layer < 0 || batch.layer >= model_.spec().layers.size()) {
    return absl::InvalidArgumentError(absl::StrFormat("the model has no layer %d", batch.layer));
  }
  const size_t top_k = model_.spec().layers[batch.layer].ffn.top_k;
  if (batch.picks.size() % top_k != 0 || batch.picks.size() / top_k * row_bytes_ != batch.rows.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d picks and %d bytes are not rows of %d picks and %d bytes", batch.picks.size(),
                        batch.rows.size(), top_k, row_bytes_));
  }
  const std::span<const int> slots = model_.ExpertSlots(batch.layer);
  for (const int32_t expert : batch.picks) {
    if (expert != -1 && (expert < 0 || expert >= slots.size() || slots[expert] < 0)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("this worker does not hold expert %d of layer %d", expert, batch.layer));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ExpertRunner::Run(const ExpertBatch& batch) {
  RETURN_IF_ERROR(Validate(batch));
  const size_t wanted = batch.picks.size() - std::ranges::count(batch.picks, -1);
  std::string reply;
  if (wanted == 0) return reply;
  reply.reserve(wanted * row_bytes_);

  Backend& backend = model_.backend();
  const std::span<const int> slots = model_.ExpertSlots(batch.layer);
  const int top_k = model_.spec().layers[batch.layer].ffn.top_k;
  const size_t all_rows = batch.picks.size() / top_k;
  absl::MutexLock lock(mutex_);
  for (size_t first = 0; first < all_rows; first += max_rows_) {
    const size_t rows = std::min(max_rows_, all_rows - first);
    const auto picks = std::span(batch.picks).subspan(first * top_k, rows * top_k);
    const auto bytes = std::as_bytes(std::span(batch.rows)).subspan(first * row_bytes_, rows * row_bytes_);
    routed_.top_k = top_k;
    routed_.rows.assign(bytes.begin(), bytes.end());
    routed_.picks.clear();
    for (const int32_t expert : picks) routed_.picks.push_back(expert < 0 ? -1 : slots[expert]);
    const size_t output_bytes = picks.size() * row_bytes_;
    if (outputs_.size() < output_bytes) outputs_.resize(output_bytes);

    RETURN_IF_ERROR(backend.ImportRouted(*workspace_, routed_));
    backend.RunExperts(*workspace_, model_.ops().layers[batch.layer].experts);
    RETURN_IF_ERROR(backend.ExportOutputs(*workspace_, std::span(outputs_).first(output_bytes)));
    for (size_t pick = 0; pick < picks.size(); ++pick) {
      if (picks[pick] >= 0)
        reply.append(reinterpret_cast<const char*>(&outputs_[pick * row_bytes_]), row_bytes_);
    }
  }
  return reply;
}

}  // namespace turnout
