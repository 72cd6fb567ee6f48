// A workspace on the GPU: its buffers, its graphs, and the two steps that it can have in flight.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/route.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/sample.h"
#include "kernels/cuda/step_inputs.h"
#include "kernels/operations.h"

namespace turnout::cuda {

// The kernels' parameter types give the shapes.
struct Activations {
  float* residual;
  uint16_t* normed;
  uint16_t* qkv;
  uint16_t* queries;
  uint16_t* attended;
  float* partials;
  int* counters;
  float* router_logits;
  int32_t* picks;
  float* pick_weights;
  int32_t* pick_slots;
  int32_t* slot_rows;
  Round* rounds;
  uint16_t* activated;
  uint16_t* outputs;
  float* logits;
  float* scores;
  ChunkSummary* summaries;
  DeviceSampleResult* results;
  int32_t* sampled;
};

// What Route has decided for the operations after it.
struct Routing {
  int rows = 0;
  int top_k = 0;
  bool dense = false;       // Every row picks expert 0 with weight 1.
  bool dispatched = false;  // Outputs are in slots, not in the order of the picks.
  // Routing and dispatch share a launch, which therefore waits for the experts' capacity factor.
  std::optional<RouteParams> pending;
};

class DeviceWorkspace : public Workspace {
 public:
  static absl::StatusOr<std::unique_ptr<DeviceWorkspace>> Create(Stream& stream, const WorkspaceShape& shape);

  // As Backend's.
  bool Begin(const Batch& batch, bool repeatable);
  void End();
  absl::StatusOr<std::vector<SampleResult>> Finish();
  absl::StatusOr<std::vector<float>> ReadLogits();

  // The step stops launching kernels, and Finish reports the cause.
  void Fail(const absl::Status& status) { status_.Update(status); }
  bool ok() const { return status_.ok(); }

  const WorkspaceShape& shape() const { return shape_; }
  const Activations& buffers() const { return buffers_; }
  const StepInputs& inputs() const { return inputs_; }
  int logits_stride() const { return RoundUp(shape_.vocab, kChunkTokens); }
  Routing& routing() { return routing_; }
  void set_sampled_tokens(int tokens) { sampled_tokens_ = tokens; }

  template <typename T>
  const T* Input(Section section) const {
    return reinterpret_cast<const T*>(static_cast<const int32_t*>(device_inputs_.get()) + section.offset);
  }

 private:
  struct Step {
    Handle inputs = NoHandle();  // Both pinned.
    Handle results = NoHandle();
    Handle done = NoHandle();
    size_t input_bytes = 0;
    std::vector<int> top_logprobs;  // For each sample.
    absl::Status status;
  };

  DeviceWorkspace(Stream& stream, const WorkspaceShape& shape);
  absl::Status AllocateBuffers();
  absl::Status SendInputs(Step& step);

  Stream& stream_;
  const WorkspaceShape shape_;
  DecodeBudget decode_budget_;
  std::vector<Handle> memory_;
  Activations buffers_ = {};
  Handle device_inputs_ = NoHandle();
  size_t device_input_bytes_ = 0;
  std::map<int, Handle> graphs_;  // By their rows.

  std::array<Step, 2> steps_;
  uint64_t ended_ = 0;
  uint64_t finished_ = 0;
  StepInputs inputs_;
  Routing routing_;
  int graph_rows_ = 0;
  int sampled_tokens_ = 0;
  absl::Status status_;
};

}  // namespace turnout::cuda
