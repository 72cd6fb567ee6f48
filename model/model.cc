#include "model/model.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "model/config.h"
#include "model/rope.h"
#include "model/weight_source.h"

namespace turnout {
namespace {

using Refs = std::vector<const TensorRef*>;

// Puts weights on a back end. After a failure it gives null pointers, and `Load` reports the cause.
class Loader {
 public:
  Loader(const ModelSpec& spec, const ModelOptions& options, WeightSource& source, Backend& backend)
      : spec_(spec),
        options_(options),
        formats_(ChooseFormats(spec, options.weights)),
        source_(source),
        backend_(backend) {}

  absl::StatusOr<ModelOps> Load() && {
    // A broken last shard should not take a whole load to come to light.
    for (const TensorRef* ref : source_.Held(spec_, options_)) RETURN_IF_ERROR(source_.View(*ref).status());
    ops_.layers.resize(spec_.layers.size());
    if (options_.attention_side) {
      RETURN_IF_ERROR(LoadEnds());
      const Vector* rope =
          Keep(backend_.LoadVector(RopeTable(spec_.rope, options_.context)), "the RoPE table");
      for (int layer = 0; layer < spec_.layers.size(); ++layer) LoadAttentionSide(layer, rope);
    }
    for (int layer = 0; layer < spec_.layers.size(); ++layer) LoadExperts(layer);
    RETURN_IF_ERROR(status_);
    return std::move(ops_);
  }

 private:
  template <typename T>
  const T* Keep(absl::StatusOr<std::unique_ptr<T>> resource, std::string_view name) {
    if (!resource.ok()) {
      status_.Update(
          {resource.status().code(), absl::StrCat("loading ", name, ": ", resource.status().message())});
      return nullptr;
    }
    const T* pointer = resource->get();
    ops_.resources.push_back(*std::move(resource));
    return pointer;
  }

  // Each run of `parts` refs is stacked into one matrix.
  const Matrix* LoadMatrix(WeightFormat format, const Refs& refs, int parts = 1, bool gated = false) {
    if (!status_.ok() || refs.front()->name.empty()) return nullptr;
    MatrixSource matrix = {.format = format, .gated = gated};
    for (size_t i = 0; i < refs.size(); ++i) {
      if (i % parts == 0) matrix.parts.emplace_back();
      matrix.parts.back().push_back(source_.View(*refs[i]).value());
    }
    const Matrix* loaded = Keep(backend_.LoadMatrix(matrix), refs.front()->name);
    source_.ReleasePages();
    return loaded;
  }

  const Vector* LoadVector(const Refs& refs) {
    if (!status_.ok() || refs.front()->name.empty()) return nullptr;
    std::vector<float> values;
    for (const TensorRef* ref : refs) status_.Update(source_.AppendValues(*ref, values));
    return status_.ok() ? Keep(backend_.LoadVector(values), refs.front()->name) : nullptr;
  }

  Norm LoadNorm(const TensorRef& ref) { return {LoadVector({&ref}), spec_.norm_epsilon}; }

  absl::Status LoadEnds() {
    const TensorMap& map = source_.map();
    bool tied = map.head.name.empty();
    // As in Transformers, a stored head that differs from the embedding overrules the tie.
    if (spec_.tied_head && !tied) {
      ASSIGN_OR_RETURN(tied, source_.StoredAlike(map.embedding, map.head));
    }
    ops_.embed = {.table = LoadMatrix(tied ? formats_.head : formats_.embedding, {&map.embedding}),
                  .scale = spec_.embedding_scale,
                  .next_norm = LoadNorm(map.layers.front().attention_norm)};
    ops_.sample = {.head = tied ? ops_.embed.table : LoadMatrix(formats_.head, {&map.head}),
                   .scale = spec_.logit_scale,
                   .tokens = options_.sampled_tokens};
    return status_;
  }

  void LoadAttentionSide(int layer, const Vector* rope) {
    const auto& [attention, ffn] = spec_.layers[layer];
    const TensorMap& map = source_.map();
    const LayerRefs& refs = map.layers[layer];
    LayerOps& ops = ops_.layers[layer];
    const bool last = layer + 1 == map.layers.size();
    ops.attention = {
        .qkv = LoadMatrix(formats_.attention, {&refs.q.weight, &refs.k.weight, &refs.v.weight}, 3),
        .bias = LoadVector({&refs.q.bias, &refs.k.bias, &refs.v.bias}),
        .heads = attention.heads,
        .qk_norm = attention.qk_norm,
        .q_norm = LoadNorm(refs.q_norm),
        .k_norm = LoadNorm(refs.k_norm),
        .clip = attention.clip,
        .rope = rope,
        .rotary_dim = spec_.rope.rotary_dim(),
        .scale = attention.scale,
        .sinks = LoadVector({&refs.sinks}),
        .kind = attention.kind,
        .last_layer = last};
    ops.output = {.projection = LoadMatrix(formats_.attention, {&refs.output.weight}),
                  .bias = LoadVector({&refs.output.bias}),
                  .scale = spec_.residual_scale};
    ops.route = {.norm = LoadNorm(refs.ffn_norm),
                 .router = LoadMatrix(WeightFormat::kBf16, {&refs.router.weight}),
                 .bias = LoadVector({&refs.router.bias}),
                 .top_k = ffn.top_k,
                 .score = ffn.score,
                 .renormalize = ffn.renormalize};

    ops.combine = {.scale = spec_.residual_scale,
                   .next_norm = LoadNorm(last ? map.final_norm : map.layers[layer + 1].attention_norm)};
  }

  void LoadExperts(int layer) {
    Refs gate_up, gate_up_bias, down, down_bias;
    for (const int expert : HeldExperts(spec_, options_, layer)) {
      const ExpertRefs& refs = source_.map().layers[layer].experts[expert];
      gate_up.insert(gate_up.end(), {&refs.gate.weight, &refs.up.weight});
      gate_up_bias.insert(gate_up_bias.end(), {&refs.gate.bias, &refs.up.bias});
      down.push_back(&refs.down.weight);
      down_bias.push_back(&refs.down.bias);
    }
    if (down.empty()) return;
    ops_.layers[layer].experts = {.gate_up = LoadMatrix(formats_.experts, gate_up, 2, /*gated=*/true),
                                  .gate_up_bias = LoadVector(gate_up_bias),
                                  .down = LoadMatrix(formats_.experts, down),
                                  .down_bias = LoadVector(down_bias),
                                  .activation = spec_.layers[layer].ffn.activation,
                                  .limit = spec_.layers[layer].ffn.limit,
                                  .capacity_factor = options_.capacity_factor};
  }

  const ModelSpec& spec_;
  const ModelOptions& options_;
  const MatrixFormats formats_;
  WeightSource& source_;
  Backend& backend_;
  ModelOps ops_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> Model::Load(const std::filesystem::path& folder,
                                                   const ModelOptions& options, Backend& backend) {
  ASSIGN_OR_RETURN(ModelSpec spec, ReadModelSpec(folder));
  RETURN_IF_ERROR(CheckOptions(spec, options));
  ModelOptions filled = options;
  if (filled.context == 0) filled.context = spec.max_positions;
  if (filled.sampled_tokens == 0 || filled.sampled_tokens > spec.vocab) filled.sampled_tokens = spec.vocab;
  ASSIGN_OR_RETURN(WeightSource source, WeightSource::Open(folder, spec, options.synthetic_weights));
  ASSIGN_OR_RETURN(ModelOps ops, Loader(spec, filled, source, backend).Load());
  return absl::WrapUnique(new Model(std::move(spec), std::move(filled), backend, std::move(ops)));
}

Model::Model(ModelSpec spec, ModelOptions options, Backend& backend, ModelOps ops)
    : spec_(std::move(spec)), options_(std::move(options)), backend_(backend), ops_(std::move(ops)) {
  for (int layer = 0; layer < spec_.layers.size(); ++layer) {
    std::vector<int>& slots = expert_slots_.emplace_back(spec_.layers[layer].ffn.experts, -1);
    int slot = 0;
    for (const int expert : HeldExperts(spec_, options_, layer)) slots[expert] = slot++;
  }
}

WorkspaceShape Model::WorkspaceShapeFor(const StepLimits& limits) const {
  WorkspaceShape shape = {.max_rows = limits.rows,
                          .max_sequences = limits.sequences,
                          .max_samples = limits.samples,
                          .max_positions = options_.context,
                          .hidden = spec_.hidden,
                          .windows = spec_.windows,
                          .vocab = spec_.vocab};
  for (const auto& [attention, ffn] : spec_.layers) {
    shape.heads.heads = std::max(shape.heads.heads, attention.heads.heads);
    shape.heads.kv_heads = std::max(shape.heads.kv_heads, attention.heads.kv_heads);
    shape.heads.head_dim = std::max(shape.heads.head_dim, attention.heads.head_dim);
    shape.experts = std::max(shape.experts, ffn.experts);
    shape.top_k = std::max(shape.top_k, ffn.top_k);
    shape.expert_width = std::max(shape.expert_width, ffn.width);
  }
  return shape;
}

absl::StatusOr<KvCaches> Model::CreateKvCaches(std::span<const int> pages_by_kind) const {
  CHECK_EQ(pages_by_kind.size(), spec_.windows.size());
  KvCaches caches;
  for (const LayerSpec& layer : spec_.layers) {
    ASSIGN_OR_RETURN(caches.emplace_back(), backend_.CreateKvCache(layer.attention.KvShapeFor(options_.kv),
                                                                   pages_by_kind[layer.attention.kind]));
  }
  return caches;
}

}  // namespace turnout
