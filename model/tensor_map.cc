#include "model/tensor_map.h"

#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "model/families.h"

namespace turnout {
namespace {

// Synthetic weights are scaled so that routing spreads over the experts, as a trained model's does. A matrix
// multiplies the size of its input by a gain. The embedding has size 1, and what all the layers add to it
// stays below that; otherwise attention's average, which tokens share, would come to decide their routes.
constexpr float kAttentionGain = 0.35F;
constexpr float kFfnGain = 1;
constexpr float kBiasSize = 0.02F;

TensorRef MatrixRef(std::string name, int rows, int cols, float gain) {
  return {.name = std::move(name),
          .shape = {rows, cols},
          .view = {.rows = rows,
                   .cols = cols,
                   .row_stride = cols,
                   .deviation = gain / std::sqrt(static_cast<float>(cols))}};
}

TensorRef VectorRef(std::string name, int size, float mean, float deviation) {
  return {.name = std::move(name),
          .shape = {size},
          .view = {.rows = 1, .cols = size, .deviation = deviation},
          .synthetic_mean = mean};
}

TensorRef NormRef(const std::string& name, int size) { return VectorRef(name + ".weight", size, 1, 0); }

LinearRef Linear(const std::string& name, int rows, int cols, bool bias, float gain = 1) {
  return {MatrixRef(name + ".weight", rows, cols, gain),
          bias ? VectorRef(name + ".bias", rows, 0, kBiasSize * gain) : TensorRef()};
}

// Part `part` of the `parts` that make up one expert's matrix in a tensor that holds all the experts.
LinearRef StackedLinear(const std::string& name, ExpertStorage storage, const FfnSpec& ffn, int expert,
                        int part, int parts, int rows, int cols, float gain) {
  LinearRef linear = {MatrixRef(name, rows, cols, gain), {}};
  TensorRef& weight = linear.weight;
  const int64_t all_rows = int64_t{parts} * rows;
  weight.shape = {ffn.experts, all_rows, cols};
  weight.offset = expert * all_rows * cols;
  weight.mxfp4 = ffn.mxfp4;
  if (storage == ExpertStorage::kFused) {
    weight.offset += int64_t{part} * rows * cols;
  } else if (ffn.mxfp4) {
    weight.offset += int64_t{part} * cols;
    weight.view.row_stride = int64_t{parts} * cols;
  } else {
    weight.shape = {ffn.experts, cols, all_rows};
    weight.offset += part;
    weight.view.row_stride = parts;
    weight.view.col_stride = all_rows;
  }
  if (ffn.bias) {
    linear.bias = VectorRef(name + "_bias", rows, 0, kBiasSize * gain);
    linear.bias.shape = {ffn.experts, all_rows};
    linear.bias.offset = expert * all_rows + part;
    linear.bias.view.col_stride = parts;
  }
  return linear;
}

ExpertRefs MapExpert(const std::string& prefix, const FfnNames& names, const FfnSpec& ffn, int hidden,
                     int expert, float gain) {
  const auto name = [&](std::string_view pattern) {
    return prefix + absl::StrReplaceAll(pattern, {{"{}", absl::StrCat(expert)}});
  };
  if (names.storage == ExpertStorage::kSeparate) {
    return {Linear(name(names.gate), ffn.width, hidden, ffn.bias),
            Linear(name(names.up), ffn.width, hidden, ffn.bias),
            Linear(name(names.down), hidden, ffn.width, ffn.bias, gain)};
  }
  return {StackedLinear(name(names.gate), names.storage, ffn, expert, 0, 2, ffn.width, hidden, 1),
          StackedLinear(name(names.gate), names.storage, ffn, expert, 1, 2, ffn.width, hidden, 1),
          StackedLinear(name(names.down), names.storage, ffn, expert, 0, 1, hidden, ffn.width, gain)};
}

LayerRefs MapLayer(const ModelSpec& spec, const Family& family, int layer,
                   absl::FunctionRef<bool(const std::string&)> has) {
  const auto& [attention, ffn] = spec.layers[layer];
  const std::string prefix = absl::StrCat("model.layers.", layer, ".");
  const float share = 1 / (std::sqrt(static_cast<float>(spec.layers.size())) * spec.residual_scale);
  const int head_dim = attention.heads.head_dim;
  const int q_size = attention.heads.heads * head_dim;
  const int kv_size = attention.heads.kv_heads * head_dim;

  LayerRefs refs = {.attention_norm = NormRef(prefix + "input_layernorm", spec.hidden),
                    .q = Linear(prefix + "self_attn.q_proj", q_size, spec.hidden, attention.bias),
                    .k = Linear(prefix + "self_attn.k_proj", kv_size, spec.hidden, attention.bias),
                    .v = Linear(prefix + "self_attn.v_proj", kv_size, spec.hidden, attention.bias),
                    .output = Linear(prefix + "self_attn.o_proj", spec.hidden, q_size, attention.bias,
                                     kAttentionGain * share),
                    .ffn_norm = NormRef(prefix + "post_attention_layernorm", spec.hidden)};
  if (attention.qk_norm != QkNorm::kNone) {
    const bool per_head = attention.qk_norm == QkNorm::kPerHead;
    refs.q_norm = NormRef(prefix + "self_attn.q_norm", per_head ? head_dim : q_size);
    refs.k_norm = NormRef(prefix + "self_attn.k_norm", per_head ? head_dim : kv_size);
  }
  if (attention.sinks) refs.sinks = VectorRef(prefix + "self_attn.sinks", attention.heads.heads, 0, 1);

  FfnNames names = DenseFfnNames();
  if (ffn.routed) {
    names = family.expert_layouts.front();
    for (const FfnNames& layout : family.expert_layouts) {
      if (has(MapExpert(prefix, layout, ffn, spec.hidden, 0, 1).down.weight.StoredNames().front()))
        names = layout;
    }
    refs.router = Linear(absl::StrCat(prefix, names.router), ffn.experts, spec.hidden, ffn.bias);
  }
  for (int expert = 0; expert < ffn.experts; ++expert) {
    refs.experts.push_back(MapExpert(prefix, names, ffn, spec.hidden, expert, kFfnGain * share));
  }
  return refs;
}

}  // namespace

std::vector<std::string> TensorRef::StoredNames() const {
  if (name.empty()) return {};
  if (mxfp4) return {name + "_blocks", name + "_scales"};
  return {name};
}

std::vector<const TensorRef*> TensorMap::AttentionSide() const {
  std::vector<const TensorRef*> refs = {&embedding, &final_norm, &head};
  for (const LayerRefs& layer : layers) {
    refs.insert(refs.end(),
                {&layer.attention_norm, &layer.q_norm, &layer.k_norm, &layer.sinks, &layer.ffn_norm});
    for (const LinearRef* linear : {&layer.q, &layer.k, &layer.v, &layer.output, &layer.router}) {
      refs.insert(refs.end(), {&linear->weight, &linear->bias});
    }
  }
  return refs;
}

std::vector<const TensorRef*> TensorMap::Expert(int layer, int expert) const {
  const auto& [gate, up, down] = layers[layer].experts[expert];
  return {&gate.weight, &gate.bias, &up.weight, &up.bias, &down.weight, &down.bias};
}

absl::StatusOr<TensorMap> MapTensors(const ModelSpec& spec, absl::FunctionRef<bool(const std::string&)> has) {
  ASSIGN_OR_RETURN(const Family family, FindFamily(spec.family));
  const float root_hidden = std::sqrt(static_cast<float>(spec.hidden));
  const float embedding_gain = root_hidden / spec.embedding_scale;
  TensorMap map = {
      .embedding = MatrixRef("model.embed_tokens.weight", spec.vocab, spec.hidden, embedding_gain),
      // Synthetic logits get a deviation of 1. With equal signs here, a tied head would predict its input.
      .final_norm = VectorRef("model.norm.weight", spec.hidden, 0,
                              1 / (spec.logit_scale * (spec.tied_head ? embedding_gain : 1))),
      .head = MatrixRef("lm_head.weight", spec.vocab, spec.hidden, 1)};
  if (spec.tied_head && !(has(map.head.name) && has(map.embedding.name))) {
    if (has(map.head.name)) map.embedding.name = map.head.name;
    map.head = {};
  }
  for (int layer = 0; layer < spec.layers.size(); ++layer)
    map.layers.push_back(MapLayer(spec, family, layer, has));
  return map;
}

}  // namespace turnout
