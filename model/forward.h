// The one forward pass, for every family, device and layout.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "model/experts.h"
#include "model/model.h"

namespace turnout {

// Runs steps, one after another, on a workspace of its own. It pauses after each dispatch, so one thread can
// overlap micro-batches by resuming several passes in turn.
class ForwardPass {
 public:
  // `model` holds the attention side. It, `caches` and `experts` must outlive the pass, and may be shared
  // with other passes.
  static absl::StatusOr<std::unique_ptr<ForwardPass>> Create(const Model& model, const KvCaches& caches,
                                                             Experts& experts, const StepLimits& limits);

  // Begins a step and runs to its first dispatch. `batch` must live until the pass is no longer paused. An
  // error here or in Resume abandons the step: it has no Finish, and its KV is partly written.
  absl::Status Start(const Batch& batch);
  bool paused() const { return paused_layer_ >= 0; }
  // Completes the dispatch in flight, and runs to the next or to the end of the step.
  absl::Status Resume();
  // Start, then Resume to the end.
  absl::Status Run(const Batch& batch);

  // See Backend::Finish and Backend::ReadLogits.
  absl::StatusOr<std::vector<SampleResult>> Finish() { return backend_.Finish(*workspace_); }
  absl::StatusOr<std::vector<float>> ReadLogits() { return backend_.ReadLogits(*workspace_); }

 private:
  ForwardPass(const Model& model, const KvCaches& caches, Experts& experts,
              std::unique_ptr<Workspace> workspace);

  absl::Status RunToDispatch(int layer);

  Backend& backend_;
  const ModelOps& ops_;
  Experts& experts_;
  std::unique_ptr<Workspace> workspace_;
  std::vector<AttentionOp> attention_;  // [layer] the model's, with the cache set.
  int paused_layer_ = -1;
  std::unique_ptr<Experts::Ticket> ticket_;
};

}  // namespace turnout
