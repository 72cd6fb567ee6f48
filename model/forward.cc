#include "model/forward.h"

#include <utility>

#include "absl/log/check.h"
#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"

namespace turnout {

absl::StatusOr<std::unique_ptr<ForwardPass>> ForwardPass::Create(const Model& model, const KvCaches& caches,
                                                                 Experts& experts, const StepLimits& limits) {
  CHECK(model.options().attention_side);
  CHECK_EQ(caches.size(), model.ops().layers.size());
  ASSIGN_OR_RETURN(auto workspace, model.backend().CreateWorkspace(model.WorkspaceShapeFor(limits)));
  return absl::WrapUnique(new ForwardPass(model, caches, experts, std::move(workspace)));
}

ForwardPass::ForwardPass(const Model& model, const KvCaches& caches, Experts& experts,
                         std::unique_ptr<Workspace> workspace)
    : backend_(model.backend()), ops_(model.ops()), experts_(experts), workspace_(std::move(workspace)) {
  for (size_t layer = 0; layer < caches.size(); ++layer) {
    attention_.push_back(ops_.layers[layer].attention);
    attention_.back().cache = caches[layer].get();
  }
}

absl::Status ForwardPass::Start(const Batch& batch) {
  CHECK(!paused());
  if (!backend_.Begin(*workspace_, batch, /*repeatable=*/experts_.IsLocal())) {
    backend_.End(*workspace_);
    return absl::OkStatus();
  }
  backend_.Embed(*workspace_, ops_.embed);
  return RunToDispatch(0);
}

absl::Status ForwardPass::RunToDispatch(int layer) {
  backend_.Project(*workspace_, attention_[layer]);
  backend_.Attend(*workspace_, attention_[layer]);
  backend_.Output(*workspace_, ops_.layers[layer].output);
  backend_.Route(*workspace_, ops_.layers[layer].route);
  ASSIGN_OR_RETURN(ticket_, experts_.Dispatch(*workspace_, layer));
  paused_layer_ = layer;
  return absl::OkStatus();
}

absl::Status ForwardPass::Resume() {
  CHECK(paused());
  const int layer = std::exchange(paused_layer_, -1);
  RETURN_IF_ERROR(experts_.Combine(*workspace_, std::move(ticket_)));
  backend_.Combine(*workspace_, ops_.layers[layer].combine);
  if (layer + 1 < ops_.layers.size()) return RunToDispatch(layer + 1);
  backend_.SampleTokens(*workspace_, ops_.sample);
  backend_.End(*workspace_);
  return absl::OkStatus();
}

absl::Status ForwardPass::Run(const Batch& batch) {
  RETURN_IF_ERROR(Start(batch));
  while (paused()) RETURN_IF_ERROR(Resume());
  return absl::OkStatus();
}

}  // namespace turnout
