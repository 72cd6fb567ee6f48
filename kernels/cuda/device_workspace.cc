#include "kernels/cuda/device_workspace.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <string_view>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "kernels/cuda/attention.h"

namespace turnout::cuda {
namespace {

// Half a million tokens. Rows beyond that in one step are not split, which only happens when there are many.
constexpr int kMaxPartials = 4096;
constexpr size_t kLeastInputBytes = size_t{1} << 20;

absl::Status CheckLimit(std::string_view what, int64_t value, int64_t most, int multiple = 1) {
  if (value <= most && value % multiple == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d, and the CUDA back end needs at most %d%s", what, value, most,
                      multiple > 1 ? absl::StrFormat(" and a multiple of %d", multiple) : ""));
}

absl::Status CheckShape(const WorkspaceShape& shape) {
  RETURN_IF_ERROR(CheckLimit("the hidden size", shape.hidden, kMaxHidden, 8));
  RETURN_IF_ERROR(CheckLimit("the head size", shape.heads.head_dim, kMaxHeadDim, 16));
  RETURN_IF_ERROR(CheckLimit("the number of experts", shape.experts, kMaxExperts));
  RETURN_IF_ERROR(CheckLimit("the number of experts for each token", shape.top_k, kMaxTopK));
  RETURN_IF_ERROR(CheckLimit("the vocabulary", shape.vocab, kMaxVocab));
  return CheckLimit("the number of expert activations in a step",
                    int64_t{shape.max_rows} * shape.top_k * shape.expert_width,
                    std::numeric_limits<int>::max());
}

}  // namespace

DeviceWorkspace::DeviceWorkspace(Stream& stream, const WorkspaceShape& shape)
    : stream_(stream), shape_(shape) {
  // Two decode blocks fit on a multiprocessor.
  decode_budget_.items =
      std::max(1, 2 * stream.properties().multiprocessors / std::max(1, shape.heads.kv_heads));
  decode_budget_.partials = std::min<int64_t>(
      kMaxPartials, int64_t{shape.max_sequences} * CeilDiv(shape.max_positions, kSegmentTokens));
}

absl::StatusOr<std::unique_ptr<DeviceWorkspace>> DeviceWorkspace::Create(Stream& stream,
                                                                         const WorkspaceShape& shape) {
  RETURN_IF_ERROR(CheckShape(shape));
  std::unique_ptr<DeviceWorkspace> workspace(new DeviceWorkspace(stream, shape));
  RETURN_IF_ERROR(workspace->AllocateBuffers());
  for (Step& step : workspace->steps_) {
    ASSIGN_OR_RETURN(step.results,
                     stream.AllocatePinned(sizeof(DeviceSampleResult) * (shape.max_samples + 1)));
    ASSIGN_OR_RETURN(step.done, stream.CreateEvent());
  }
  return workspace;
}

absl::Status DeviceWorkspace::AllocateBuffers() {
  absl::Status status;
  const auto allocate = [&]<typename T>(T*& buffer, int64_t count) {
    absl::StatusOr<Handle> memory = stream_.Allocate(RoundUp(sizeof(T) * std::max<int64_t>(count, 1), 16));
    status.Update(memory.status());
    if (memory.ok()) buffer = static_cast<T*>(memory_.emplace_back(*std::move(memory)).get());
  };
  const auto [heads, kv_heads, head_dim] = shape_.heads;
  const int64_t rows = shape_.max_rows;
  const int64_t picks = rows * shape_.top_k;
  const int64_t logits = int64_t{shape_.max_samples} * logits_stride();
  const int64_t counters = rows * std::max(heads, 1) + 1;
  Activations& b = buffers_;
  allocate(b.residual, rows * shape_.hidden);
  allocate(b.normed, rows * shape_.hidden);
  allocate(b.qkv, rows * (heads + 2 * kv_heads) * head_dim);
  allocate(b.queries, rows * heads * PaddedHeadDim(head_dim));
  allocate(b.attended, rows * heads * head_dim);
  allocate(b.partials, int64_t{decode_budget_.partials} * heads * PartialFloats(PaddedHeadDim(head_dim)));
  allocate(b.counters, counters);
  allocate(b.router_logits, rows * shape_.experts);
  allocate(b.picks, picks);
  allocate(b.pick_weights, picks);
  allocate(b.pick_slots, picks);
  allocate(b.slot_rows, picks);
  allocate(b.rounds, picks);
  allocate(b.activated, picks * shape_.expert_width);
  allocate(b.outputs, picks * shape_.hidden);
  allocate(b.logits, logits);
  allocate(b.scores, logits);
  allocate(b.summaries, logits / kChunkTokens);
  allocate(b.results, shape_.max_samples);
  allocate(b.sampled, shape_.max_samples);
  RETURN_IF_ERROR(status);
  stream_.Zero(b.counters, counters * sizeof(int));
  return stream_.Synchronize();
}

absl::Status DeviceWorkspace::SendInputs(Step& step) {
  const size_t bytes = inputs_.words.size() * sizeof(int32_t);
  const size_t roomy = std::bit_ceil(std::max(bytes, kLeastInputBytes));
  if (bytes > step.input_bytes) {
    ASSIGN_OR_RETURN(step.inputs, stream_.AllocatePinned(roomy));
    step.input_bytes = roomy;
  }
  if (bytes > device_input_bytes_) {
    RETURN_IF_ERROR(stream_.Synchronize());
    graphs_.clear();  // They hold the old address.
    ASSIGN_OR_RETURN(device_inputs_, stream_.Allocate(roomy));
    device_input_bytes_ = roomy;
  }
  std::memcpy(step.inputs.get(), inputs_.words.data(), bytes);
  stream_.Copy(device_inputs_.get(), step.inputs.get(), bytes);
  return absl::OkStatus();
}

bool DeviceWorkspace::Begin(const Batch& batch, bool repeatable) {
  CHECK_LT(ended_ - finished_, steps_.size());
  CHECK_LE(batch.tokens.size(), shape_.max_rows);
  CHECK_LE(batch.samples.size(), shape_.max_samples);
  Step& step = steps_[ended_ % steps_.size()];
  step.top_logprobs.clear();
  for (const Sample& sample : batch.samples) step.top_logprobs.push_back(sample.top_logprobs);
  graph_rows_ = repeatable ? GraphRows(batch, shape_) : 0;
  LowerBatch(batch, shape_, decode_budget_, graph_rows_, inputs_);
  status_ = SendInputs(step);
  if (!ok()) graph_rows_ = 0;
  if (graphs_.contains(graph_rows_)) return false;
  if (graph_rows_ > 0) stream_.BeginCapture();
  return true;
}

void DeviceWorkspace::End() {
  if (graph_rows_ > 0 && !graphs_.contains(graph_rows_)) {
    Handle graph = stream_.EndCapture();
    if (ok()) graphs_.emplace(graph_rows_, std::move(graph));
  }
  if (graph_rows_ > 0 && ok()) stream_.Replay(graphs_.at(graph_rows_));
  Step& step = steps_[ended_++ % steps_.size()];
  step.status = std::exchange(status_, absl::OkStatus());
  stream_.Copy(step.results.get(), buffers_.results, step.top_logprobs.size() * sizeof(DeviceSampleResult));
  stream_.Record(step.done);
}

absl::StatusOr<std::vector<SampleResult>> DeviceWorkspace::Finish() {
  CHECK_LT(finished_, ended_);
  const Step& step = steps_[finished_++ % steps_.size()];
  RETURN_IF_ERROR(stream_.Wait(step.done));
  RETURN_IF_ERROR(step.status);
  std::vector<SampleResult> results;
  results.reserve(step.top_logprobs.size());
  for (const int top : step.top_logprobs) {
    const DeviceSampleResult& result =
        static_cast<const DeviceSampleResult*>(step.results.get())[results.size()];
    results.push_back({result.chosen, {result.top, result.top + std::min(top, sampled_tokens_)}});
  }
  return results;
}

absl::StatusOr<std::vector<float>> DeviceWorkspace::ReadLogits() {
  const size_t samples = steps_[(ended_ - 1) % steps_.size()].top_logprobs.size();
  std::vector<float> logits(samples * sampled_tokens_);
  for (size_t i = 0; i < samples; ++i) {
    stream_.Copy(logits.data() + i * sampled_tokens_, buffers_.logits + i * logits_stride(),
                 sampled_tokens_ * sizeof(float));
  }
  RETURN_IF_ERROR(stream_.Synchronize());
  return logits;
}

}  // namespace turnout::cuda
