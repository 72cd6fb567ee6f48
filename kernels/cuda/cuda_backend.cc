#include "kernels/cuda/cuda_backend.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/device_workspace.h"
#include "kernels/cuda/gemm_planner.h"
#include "kernels/cuda/weight_loader.h"
#include "kernels/cuda/wgmma_check.h"

namespace turnout::cuda {
namespace {

struct DeviceKvCache : KvCache {
  Handle memory = NoHandle();
  KvFormat format = KvFormat::kBf16;
};

DeviceWorkspace& Own(Workspace& workspace) { return static_cast<DeviceWorkspace&>(workspace); }

NormParams Lower(const Norm& norm) { return {Values(norm.weight), norm.epsilon}; }

int Rows(const DeviceWorkspace& w) { return w.inputs().tokens.count; }

ResidualRows Residual(const DeviceWorkspace& w, const Norm& norm) {
  return {Rows(w), w.shape().hidden, w.buffers().residual, w.buffers().normed, Lower(norm)};
}

DispatchParams DispatchBuffers(DeviceWorkspace& w, int experts) {
  const Activations& b = w.buffers();
  return {.rows = w.routing().rows,
          .top_k = w.routing().top_k,
          .experts = experts,
          .picks = b.picks,
          .pick_slots = b.pick_slots,
          .slot_rows = b.slot_rows,
          .rounds = b.rounds};
}

size_t RowBytes(const DeviceWorkspace& w) { return w.shape().hidden * sizeof(uint16_t); }

class CudaBackend : public Backend {
 public:
  CudaBackend(std::unique_ptr<Stream> stream, std::unique_ptr<WeightLoader> loader, bool wgmma)
      : stream_(std::move(stream)), loader_(std::move(loader)), planner_(stream_->properties(), wgmma) {
    const DeviceProperties& device = stream_->properties();
    // A workspace for the larger steps takes about 3 GB.
    const bool roomy = stream_->FreeBytes() > int64_t{32} << 30;
    info_ = {.device = absl::StrCat(device.name, wgmma ? " (mma.sync and wgmma)" : " (mma.sync)"),
             .numerics_class = absl::StrCat("cuda-sm", device.architecture),
             .row_dtype = Dtype::kBf16,
             .step_rows = roomy ? 8192 : 2048,
             .step_samples = roomy ? 1024 : 256,
             .asynchronous = true};
  }

  BackendInfo Info() const override { return info_; }
  std::optional<int64_t> FreeDeviceBytes() const override { return stream_->FreeBytes(); }
  int64_t KvPageBytes(const KvShape& shape) const override {
    return int64_t{shape.kv_heads} * HeadPageBytes(shape.format, PaddedHeadDim(shape.head_dim));
  }

  absl::StatusOr<std::unique_ptr<Matrix>> LoadMatrix(const MatrixSource& source) override {
    return loader_->LoadMatrix(source);
  }

  absl::StatusOr<std::unique_ptr<Vector>> LoadVector(std::span<const float> values) override {
    return loader_->LoadVector(values);
  }

  absl::StatusOr<std::unique_ptr<KvCache>> CreateKvCache(const KvShape& shape, int pages) override {
    auto cache = std::make_unique<DeviceKvCache>();
    cache->format = shape.format;
    ASSIGN_OR_RETURN(cache->memory, stream_->Allocate(pages * KvPageBytes(shape)));
    return cache;
  }

  absl::StatusOr<std::unique_ptr<Workspace>> CreateWorkspace(const WorkspaceShape& shape) override {
    return DeviceWorkspace::Create(*stream_, shape);
  }

  bool Begin(Workspace& workspace, const Batch& batch, bool repeatable) override {
    return Own(workspace).Begin(batch, repeatable);
  }

  void Embed(Workspace& workspace, const EmbedOp& op) override {
    const DeviceWorkspace& w = Own(workspace);
    if (!w.ok()) return;
    LaunchEmbed(*stream_, {.stream = Residual(w, op.next_norm),
                           .table = Packed(op.table),
                           .scale = op.scale,
                           .tokens = w.Input<int32_t>(w.inputs().tokens),
                           .sampled = w.buffers().sampled});
  }

  void Project(Workspace& workspace, const AttentionOp& op) override {
    DeviceWorkspace& w = Own(workspace);
    if (op.rotary_dim % 16 != 0) {
      w.Fail(absl::InvalidArgumentError(
          absl::StrCat("the CUDA back end rotates a multiple of 16 dimensions, not ", op.rotary_dim)));
    }
    MultiplyDense(w, {.weights = Packed(op.qkv),
                      .input = w.buffers().normed,
                      .slots = Rows(w),
                      .bias = Values(op.bias),
                      .output = w.buffers().qkv,
                      .output_stride = Packed(op.qkv).rows});
  }

  void Attend(Workspace& workspace, const AttentionOp& op) override {
    const DeviceWorkspace& w = Own(workspace);
    if (!w.ok()) return;
    // Prefill items were cut for the workspace's heads.
    CHECK_EQ(op.heads.heads * w.shape().heads.kv_heads, op.heads.kv_heads * w.shape().heads.heads);
    const auto& cache = static_cast<const DeviceKvCache&>(*op.cache);
    const StepInputs::Kind& kind = w.inputs().kinds[op.kind];
    const bool normed = op.qk_norm != QkNorm::kNone;
    const AttentionParams params = {.heads = op.heads,
                                    .qkv = w.buffers().qkv,
                                    .qk_norm = op.qk_norm,
                                    .q_norm = normed ? Lower(op.q_norm) : NormParams{},
                                    .k_norm = normed ? Lower(op.k_norm) : NormParams{},
                                    .clip = op.clip,
                                    .rope = Values(op.rope),
                                    .rotary_dim = op.rotary_dim,
                                    .scale = op.scale,
                                    .sinks = Values(op.sinks),
                                    .window = w.shape().windows[op.kind],
                                    .kv_format = cache.format,
                                    .cache = static_cast<char*>(cache.memory.get()),
                                    .pages = w.Input<int32_t>({}),
                                    .decode_items = w.Input<DecodeItem>(kind.decode_items),
                                    .decode_count = kind.decode_items.count,
                                    .partials = w.buffers().partials,
                                    .counters = w.buffers().counters,
                                    .prefill_rows = w.Input<PrefillRow>(kind.prefill_rows),
                                    .prefill_row_count = kind.prefill_rows.count,
                                    .prefill_items = w.Input<PrefillItem>(kind.prefill_items),
                                    .prefill_count = kind.prefill_items.count,
                                    .queries = w.buffers().queries,
                                    .attended = w.buffers().attended};
    if (params.decode_count > 0) LaunchDecodeAttention(*stream_, params);
    if (params.prefill_count > 0) LaunchPrefillAttention(*stream_, params);
  }

  void Output(Workspace& workspace, const OutputOp& op) override {
    const DeviceWorkspace& w = Own(workspace);
    MultiplyDense(w, {.weights = Packed(op.projection),
                      .input = w.buffers().attended,
                      .slots = Rows(w),
                      .epilogue = Epilogue::kAddToF32,
                      .bias = Values(op.bias),
                      .scale = op.scale,
                      .output = w.buffers().residual,
                      .output_stride = w.shape().hidden});
  }

  void Route(Workspace& workspace, const RouteOp& op) override {
    DeviceWorkspace& w = Own(workspace);
    w.routing() = {.rows = Rows(w), .top_k = op.top_k, .dense = op.router == nullptr};
    if (!w.ok()) return;
    if (op.router == nullptr) return LaunchNorm(*stream_, Residual(w, op.norm));
    w.routing().pending = {.stream = Residual(w, op.norm),
                           .live_rows = w.Input<int32_t>(w.inputs().live_rows),
                           .router = Packed(op.router),
                           .bias = Values(op.bias),
                           .score = op.score,
                           .renormalize = op.renormalize,
                           .scale = op.scale,
                           .logits = w.buffers().router_logits,
                           .counters = w.buffers().counters,
                           .pick_weights = w.buffers().pick_weights,
                           .dispatch = DispatchBuffers(w, Packed(op.router).rows)};
  }

  void RunExperts(Workspace& workspace, const ExpertsOp& op) override {
    DeviceWorkspace& w = Own(workspace);
    if (!w.ok()) return;
    const Activations& b = w.buffers();
    GemmParams gate_up = {.weights = Packed(op.gate_up),
                          .input = b.normed,
                          .slots = w.routing().rows,
                          .epilogue = Epilogue::kGatedBf16,
                          .bias = Values(op.gate_up_bias),
                          .activation = op.activation,
                          .limit = op.limit,
                          .output = b.activated,
                          .output_stride = Packed(op.down).cols};
    GemmParams down = {.weights = Packed(op.down),
                       .input = b.activated,
                       .slots = w.routing().rows,
                       .bias = Values(op.down_bias),
                       .output = b.outputs,
                       .output_stride = w.shape().hidden};
    if (w.routing().dense) {
      MultiplyDense(w, gate_up);
      return MultiplyDense(w, down);
    }
    const DispatchParams dispatch = Dispatch(w, op);
    gate_up.slot_rows = dispatch.slot_rows;
    gate_up.rounds_are_ready = false;
    for (GemmParams* gemm : {&gate_up, &down}) {
      gemm->rounds = dispatch.rounds;
      gemm->round_count = dispatch.MaxRounds();
      LaunchGemm(*stream_, *gemm,
                 planner_.PlanGrouped(gemm->weights, dispatch.round_slots, gemm->round_count));
    }
  }

  void Combine(Workspace& workspace, const CombineOp& op) override {
    DeviceWorkspace& w = Own(workspace);
    if (!w.ok()) return;
    LaunchCombine(*stream_, {.stream = Residual(w, op.next_norm),
                             .top_k = w.routing().top_k,
                             .scale = op.scale,
                             .outputs = w.buffers().outputs,
                             .pick_slots = w.routing().dispatched ? w.buffers().pick_slots : nullptr,
                             .pick_weights = w.routing().dense ? nullptr : w.buffers().pick_weights});
  }

  void SampleTokens(Workspace& workspace, const SampleOp& op) override {
    DeviceWorkspace& w = Own(workspace);
    const int count = w.inputs().samples.count;
    if (count == 0 || !w.ok()) return;
    const Activations& b = w.buffers();
    w.set_sampled_tokens(op.tokens);
    MultiplyDense(w, {.weights = Packed(op.head),
                      .input = b.normed,
                      .slot_rows = w.Input<int32_t>(w.inputs().sample_rows),
                      .slots = count,
                      .epilogue = Epilogue::kStoreF32,
                      .scale = op.scale,
                      .output = b.logits,
                      .output_stride = w.logits_stride()});
    LaunchSample(*stream_, {.count = count,
                            .samples = w.Input<DeviceSample>(w.inputs().samples),
                            .words = w.Input<int32_t>({}),
                            .tokens = op.tokens,
                            .stride = w.logits_stride(),
                            .logits = b.logits,
                            .scores = b.scores,
                            .summaries = b.summaries,
                            .results = b.results,
                            .sampled = b.sampled});
  }

  void End(Workspace& workspace) override { Own(workspace).End(); }
  absl::StatusOr<std::vector<SampleResult>> Finish(Workspace& workspace) override {
    return Own(workspace).Finish();
  }
  absl::StatusOr<std::vector<float>> ReadLogits(Workspace& workspace) override {
    return Own(workspace).ReadLogits();
  }

  absl::Status ExportRouted(Workspace& workspace, RoutedRows& routed) override {
    DeviceWorkspace& w = Own(workspace);
    Routing& routing = w.routing();
    routed.top_k = routing.top_k;
    routed.picks.assign(size_t{1} * routing.rows * routing.top_k, 0);
    routed.rows.resize(routing.rows * RowBytes(w));
    if (const auto route = std::exchange(routing.pending, std::nullopt)) {
      LaunchRoute(*stream_, *route);
      stream_->Copy(routed.picks.data(), w.buffers().picks, routed.picks.size() * sizeof(int32_t));
    }
    stream_->Copy(routed.rows.data(), w.buffers().normed, routed.rows.size());
    return stream_->Synchronize();
  }

  absl::Status ImportRouted(Workspace& workspace, const RoutedRows& routed) override {
    DeviceWorkspace& w = Own(workspace);
    const int rows = routed.rows.size() / RowBytes(w);
    if (rows == 0 || rows > w.shape().max_rows || routed.top_k < 1 || routed.top_k > w.shape().top_k ||
        routed.rows.size() != rows * RowBytes(w) || routed.picks.size() != size_t{1} * rows * routed.top_k) {
      return absl::InvalidArgumentError("the routed rows do not fit this worker's workspace");
    }
    w.routing() = {.rows = rows, .top_k = routed.top_k};
    stream_->Copy(w.buffers().picks, routed.picks.data(), routed.picks.size() * sizeof(int32_t));
    stream_->Copy(w.buffers().normed, routed.rows.data(), routed.rows.size());
    return stream_->Synchronize();
  }

  absl::Status ExportOutputs(Workspace& workspace, std::span<std::byte> outputs) override {
    DeviceWorkspace& w = Own(workspace);
    std::vector<int32_t> slots(size_t{1} * w.routing().rows * w.routing().top_k);
    CHECK_EQ(outputs.size(), slots.size() * RowBytes(w));
    stream_->Copy(slots.data(), w.buffers().pick_slots, slots.size() * sizeof(int32_t));
    RETURN_IF_ERROR(stream_->Synchronize());
    std::vector<std::byte> sorted((std::ranges::max(slots) + 1) * RowBytes(w));
    stream_->Copy(sorted.data(), w.buffers().outputs, sorted.size());
    RETURN_IF_ERROR(stream_->Synchronize());
    for (size_t pick = 0; pick < slots.size(); ++pick) {
      if (slots[pick] >= 0)
        std::memcpy(&outputs[pick * RowBytes(w)], &sorted[slots[pick] * RowBytes(w)], RowBytes(w));
    }
    return absl::OkStatus();
  }

  absl::Status ImportOutputs(Workspace& workspace, std::span<const std::byte> outputs) override {
    DeviceWorkspace& w = Own(workspace);
    CHECK_EQ(outputs.size(), RowBytes(w) * w.routing().rows * w.routing().top_k);
    stream_->Copy(w.buffers().outputs, outputs.data(), outputs.size());
    return stream_->Synchronize();
  }

 private:
  void MultiplyDense(const DeviceWorkspace& w, const GemmParams& params) {
    if (w.ok()) LaunchGemm(*stream_, params, planner_.PlanDense(params.weights, params.slots));
  }

  DispatchParams Dispatch(DeviceWorkspace& w, const ExpertsOp& op) {
    DispatchParams dispatch = DispatchBuffers(w, Packed(op.gate_up).count);
    dispatch.round_slots =
        planner_.RoundSlots(op.capacity_factor, dispatch.rows, dispatch.top_k, dispatch.experts);
    std::optional<RouteParams> route = std::exchange(w.routing().pending, std::nullopt);
    const bool fused = route.has_value() && dispatch.pick_count() <= kPicksPerBlock;
    if (route.has_value()) {
      CHECK_EQ(route->dispatch.experts, dispatch.experts);
      route->dispatch = dispatch;
      route->dispatches = fused;
      LaunchRoute(*stream_, *route);
    }
    if (!fused) LaunchDispatch(*stream_, dispatch);
    w.routing().dispatched = true;
    return dispatch;
  }

  std::unique_ptr<Stream> stream_;
  std::unique_ptr<WeightLoader> loader_;
  GemmPlanner planner_;
  BackendInfo info_;
};

}  // namespace
}  // namespace turnout::cuda

namespace turnout {

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int device) {
  ASSIGN_OR_RETURN(auto stream, cuda::Stream::Open(device));
  ASSIGN_OR_RETURN(auto loader, cuda::WeightLoader::Create(*stream));
  ASSIGN_OR_RETURN(const bool wgmma, cuda::WgmmaMatchesMma(*stream, *loader));
  return std::make_unique<cuda::CudaBackend>(std::move(stream), std::move(loader), wgmma);
}

}  // namespace turnout
