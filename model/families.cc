#include "model/families.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace turnout {
namespace {

using enum ExpertStorage;

constexpr FfnNames kQwenExperts = {kSeparate, "mlp.gate", "mlp.experts.{}.gate_proj",
                                   "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj"};
constexpr FfnNames kFusedExperts = {kFused, "mlp.gate", "mlp.experts.gate_up_proj", "",
                                    "mlp.experts.down_proj"};
constexpr FfnNames kMixtralExperts = {kSeparate, "block_sparse_moe.gate", "block_sparse_moe.experts.{}.w1",
                                      "block_sparse_moe.experts.{}.w3", "block_sparse_moe.experts.{}.w2"};
constexpr FfnNames kGraniteExperts = {kFused, "block_sparse_moe.router.layer",
                                      "block_sparse_moe.input_linear.weight", "",
                                      "block_sparse_moe.output_linear.weight"};
constexpr FfnNames kGraniteFusedExperts = {kFused, "block_sparse_moe.router",
                                           "block_sparse_moe.experts.gate_up_proj", "",
                                           "block_sparse_moe.experts.down_proj"};
constexpr FfnNames kGptOssExperts = {kInterleaved, "mlp.router", "mlp.experts.gate_up_proj", "",
                                     "mlp.experts.down_proj"};

// A family without "norm_topk_prob" always renormalises.
std::vector<Family> Families() {
  return {
      {.name = "gpt_oss",
       .settings = R"({"num_local_experts": 128, "num_experts_per_tok": 4, "num_key_value_heads": 8,
           "head_dim": 64, "attention_bias": true, "sliding_window": 128, "swiglu_limit": 7,
           "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "rope_theta": 150000,
           "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                               "original_max_position_embeddings": 4096}})",
       .sinks = true,
       .windowed_layers = WindowedLayers::kEven,
       .ffn_bias = true,
       .activation = Activation::kClampedSwiGlu,
       .expert_layouts = {kGptOssExperts}},
      {.name = "granitemoe",
       .settings = R"({"num_local_experts": 8, "num_experts_per_tok": 2, "embedding_multiplier": 1,
           "residual_multiplier": 1, "attention_multiplier": 1, "logits_scaling": 1})",
       .expert_layouts = {kGraniteExperts, kGraniteFusedExperts}},
      {.name = "llama", .settings = R"({"mlp_bias": false})"},
      {.name = "mixtral",
       .settings = R"({"num_local_experts": 8, "num_experts_per_tok": 2, "num_key_value_heads": 8,
           "sliding_window": null, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072,
           "rope_theta": 1e6})",
       .expert_layouts = {kMixtralExperts, kFusedExperts}},
      {.name = "olmoe",
       .settings = R"({"num_local_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": false,
           "clip_qkv": null, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096})",
       .qk_norm = QkNorm::kWholeRow,
       .expert_layouts = {kQwenExperts, kFusedExperts}},
      {.name = "qwen3",
       .settings = R"({"num_key_value_heads": 32, "head_dim": 128, "use_sliding_window": false,
           "sliding_window": 4096, "max_window_layers": 28, "max_position_embeddings": 32768})",
       .qk_norm = QkNorm::kPerHead,
       .windowed_layers = WindowedLayers::kFromMaxWindowLayers},
      {.name = "qwen3_moe",
       .settings = R"({"num_local_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false,
           "moe_intermediate_size": 768, "decoder_sparse_step": 1, "mlp_only_layers": [],
           "num_key_value_heads": 4, "use_sliding_window": false, "sliding_window": 4096,
           "max_window_layers": null, "use_qk_norm": true, "max_position_embeddings": 32768})",
       .qk_norm = QkNorm::kPerHead,
       .expert_layouts = {kQwenExperts, kFusedExperts}},
  };
}

}  // namespace

std::string_view CommonSettings() {
  return R"({"model_type": null, "vocab_size": null, "hidden_size": null, "intermediate_size": null,
      "num_hidden_layers": null, "num_attention_heads": null, "num_key_value_heads": null, "head_dim": null,
      "layer_types": null, "hidden_act": "silu", "attention_bias": false, "rms_norm_eps": 1e-6,
      "max_position_embeddings": 2048, "original_max_position_embeddings": null,
      "tie_word_embeddings": false, "rope_theta": 10000, "rope_parameters": null, "rope_scaling": null,
      "partial_rotary_factor": 1, "quantization_config": null})";
}

FfnNames DenseFfnNames() { return {kSeparate, "", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}; }

absl::StatusOr<Family> FindFamily(std::string_view model_type) {
  std::vector<std::string_view> names;
  for (Family& family : Families()) {
    if (family.name == model_type) return std::move(family);
    names.push_back(family.name);
  }
  return absl::UnimplementedError(absl::StrCat(
      "the model_type \"", model_type, "\" is not supported; these are: ", absl::StrJoin(names, ", ")));
}

}  // namespace turnout
