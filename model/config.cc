#include "model/config.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "model/families.h"
#include "model/rope.h"
#include "model/settings.h"

namespace turnout {
namespace {

using nlohmann::json;

// Several times those of any published model, and small enough that products of sizes cannot overflow.
constexpr int kMaxLayers = 512;
constexpr int kMaxExperts = 2048;
constexpr int kMaxHeads = 1024;
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxVocab = 1 << 22;

// Keys that tell of training, tooling or generation, or repeat another key, and leave the logits alone.
constexpr std::string_view kInertKeys =
    "_* *_token_id *_token_ids *_version *dropout* *_pdrop *_loss_coef *_penalty unsloth* transformers* "
    "output_* "
    "architectures auto_map dtype torch_dtype use_cache cache_implementation attn_implementation "
    "initializer_range pretraining_tp router_jitter_noise gradient_checkpointing is_llama_config is_decoder "
    "return_dict id2label label2id name_or_path model_name experts_per_token initial_context_length "
    "activation_function max_sequence_length max_length min_length do_sample temperature top_k top_p "
    "typical_p "
    "num_beams num_beam_groups num_return_sequences task_specific_params";

bool IsInert(const std::string& key, const json& value) {
  if (value.is_null() || value == false || value == 0) return true;  // Switched off.
  const std::vector<std::string> patterns = absl::StrSplit(kInertKeys, ' ');
  return std::ranges::any_of(
      patterns, [&](const std::string& glob) { return fnmatch(glob.c_str(), key.c_str(), 0) == 0; });
}

// The family's settings, with the file's values in place of the defaults.
absl::StatusOr<json> MergeWithDefaults(const Family& family, const json& file) {
  json merged = json::parse(CommonSettings());
  merged.update(json::parse(family.settings));
  for (const auto& [name, value] : file.items()) {
    const std::string key = name == "num_experts" ? "num_local_experts" : name;
    if (merged.contains(key)) {
      // Null switches off a window, and leaves the head shape to be derived. Elsewhere it asks for the
      // default.
      if (!value.is_null() || key == "sliding_window" || key == "head_dim" || key == "num_key_value_heads") {
        merged[key] = value;
      }
    } else if (!IsInert(key, value)) {
      return absl::UnimplementedError(absl::StrCat("config.json: the setting \"", name,
                                                   "\" is not one that Turnout knows for ", family.name,
                                                   " models; if it has no effect on the output, remove it"));
    }
  }
  return merged;
}

AttentionSpec ReadAttention(Settings& config, const Family& family, int hidden) {
  HeadShape heads;
  heads.heads = config.Int("num_attention_heads", 1, kMaxHeads);
  heads.kv_heads =
      config.Has("num_key_value_heads") ? config.Int("num_key_value_heads", 1, kMaxHeads) : heads.heads;
  heads.head_dim = config.Has("head_dim") ? config.Int("head_dim", 2, 1024) : hidden / heads.heads;
  if (heads.heads % heads.kv_heads != 0) {
    config.Fail("num_attention_heads must be a multiple of num_key_value_heads");
  }
  if (heads.head_dim == 0 || heads.head_dim % 2 != 0) {
    config.Fail(absl::StrCat("head_dim is ", heads.head_dim, " but must be even and positive"));
  }
  return {.heads = heads,
          .scale = static_cast<float>(config.Positive("attention_multiplier", 1 / std::sqrt(heads.head_dim))),
          .qk_norm = family.qk_norm,
          .clip = static_cast<float>(config.Positive("clip_qkv", 0)),
          .bias = config.Flag("attention_bias"),
          .sinks = family.sinks};
}

// 0 if the layer sees everything.
int ReadWindow(Settings& config, const Family& family, int layer, int layers) {
  const bool enabled = config.Has("sliding_window") && config.Flag("use_sliding_window", true);
  const int window = enabled ? config.Int("sliding_window", 1, 1 << 30) : 0;
  if (config.Has("layer_types")) {
    const json& types = config.Get("layer_types");
    if (!types.is_array() || types.size() != layers) {
      config.Fail(absl::StrCat("layer_types must list the ", layers, " layers"));
    } else if (types[layer] == "sliding_attention") {
      if (!enabled) config.Fail("layer_types has sliding_attention, but no sliding_window is in force");
      return window;
    } else if (types[layer] != "full_attention") {
      config.Fail(absl::StrCat("layer_types has ", types[layer].dump(), ", which is not supported"));
    }
    return 0;
  }
  switch (family.windowed_layers) {
    case WindowedLayers::kAll:
      return window;
    case WindowedLayers::kEven:
      return layer % 2 == 0 ? window : 0;
    case WindowedLayers::kFromMaxWindowLayers:
      return layer >= config.Int("max_window_layers", 0, kMaxLayers) ? window : 0;
  }
  return 0;
}

bool ReadMxfp4(Settings& config, const Family& family) {
  const json& quantization = config.Get("quantization_config");
  if (quantization.empty()) return false;
  const json method = quantization.is_object() ? quantization.value("quant_method", json()) : quantization;
  const bool storable = std::ranges::any_of(family.expert_layouts, [](const FfnNames& names) {
    return names.storage == ExpertStorage::kInterleaved;
  });
  if (method != "mxfp4" || !storable) {
    config.Fail(absl::StrCat("quantization_config has the quant_method ", method.dump(),
                             ", which is not supported for ", family.name,
                             " models; use the 16-bit checkpoint with --weights int8 or int4"));
  }
  return true;
}

FfnSpec ReadFfn(Settings& config, const Family& family, int layer, int hidden) {
  FfnSpec ffn = {.bias = config.Flag("mlp_bias", family.ffn_bias),
                 .activation = family.activation,
                 .limit = static_cast<float>(config.Positive("swiglu_limit", 0)),
                 .mxfp4 = ReadMxfp4(config, family)};
  const int step = config.Has("decoder_sparse_step") ? config.Int("decoder_sparse_step", 1, kMaxLayers) : 1;
  ffn.routed = !family.expert_layouts.empty() && (layer + 1) % step == 0 &&
               std::ranges::count(config.Indices("mlp_only_layers"), layer) == 0;
  const bool own_width = ffn.routed && config.Has("moe_intermediate_size");
  ffn.width = config.Int(own_width ? "moe_intermediate_size" : "intermediate_size", 1, kMaxWidth);
  if (ffn.routed) {
    ffn.experts = config.Int("num_local_experts", 1, kMaxExperts);
    ffn.top_k = config.Int("num_experts_per_tok", 1, ffn.experts);
    ffn.renormalize = config.Flag("norm_topk_prob", true);
  }
  if (ffn.mxfp4 && (hidden % kMxfp4Group != 0 || ffn.width % kMxfp4Group != 0)) {
    config.Fail(
        absl::StrCat("MXFP4 needs hidden_size and intermediate_size to be multiples of ", kMxfp4Group));
  }
  return ffn;
}

}  // namespace

absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const json file, ReadJsonObject(folder / "config.json"));
  Settings raw(file, "config.json");
  ModelSpec spec = {.family = raw.Text("model_type")};
  RETURN_IF_ERROR(raw.status());
  ASSIGN_OR_RETURN(const Family family, FindFamily(spec.family));
  ASSIGN_OR_RETURN(json merged, MergeWithDefaults(family, file));
  Settings config(std::move(merged), "config.json");

  if (const std::string activation = config.Text("hidden_act");
      activation != "silu" && activation != "swish") {
    config.Fail(absl::StrCat("hidden_act is \"", activation, "\", but only silu is supported"));
  }
  spec.hidden = config.Int("hidden_size", 1, kMaxWidth);
  spec.vocab = config.Int("vocab_size", 1, kMaxVocab);
  spec.max_positions = config.Int("max_position_embeddings", 2, kMaxPositions);
  spec.tied_head = config.Flag("tie_word_embeddings");
  spec.norm_epsilon = static_cast<float>(config.Number("rms_norm_eps", 0, 1));
  spec.embedding_scale = static_cast<float>(config.Positive("embedding_multiplier", 1));
  spec.residual_scale = static_cast<float>(config.Positive("residual_multiplier", 1));
  spec.logit_scale = static_cast<float>(1 / config.Positive("logits_scaling", 1));
  AttentionSpec attention = ReadAttention(config, family, spec.hidden);
  ASSIGN_OR_RETURN(spec.rope, ReadRopeSpec(config, attention.heads.head_dim, spec.max_positions));

  const int layers = config.Int("num_hidden_layers", 1, kMaxLayers);
  std::vector<int> windows;
  for (int layer = 0; layer < layers; ++layer) {
    const int window = ReadWindow(config, family, layer, layers);
    windows.push_back(window < spec.max_positions ? window : 0);
  }
  spec.windows = windows;
  std::ranges::sort(spec.windows);
  spec.windows.erase(std::ranges::unique(spec.windows).begin(), spec.windows.end());
  for (int layer = 0; layer < layers; ++layer) {
    attention.kind = static_cast<int>(std::ranges::find(spec.windows, windows[layer]) - spec.windows.begin());
    spec.layers.push_back({attention, ReadFfn(config, family, layer, spec.hidden)});
  }
  RETURN_IF_ERROR(config.status());
  return spec;
}

absl::StatusOr<GenerationConfig> ReadGenerationConfig(const std::filesystem::path& folder) {
  GenerationConfig result;
  for (const std::string_view name : {"config.json", "generation_config.json"}) {
    absl::StatusOr<json> file = ReadJsonObject(folder / name);
    const bool for_generation = name != "config.json";
    if (for_generation && absl::IsNotFound(file.status())) break;
    RETURN_IF_ERROR(file.status());
    Settings config(*std::move(file), std::string(name));
    for (const int token : config.Indices("eos_token_id")) result.eos_tokens.push_back(token);
    if (for_generation) {
      if (config.Has("temperature")) result.temperature = config.Number("temperature", 0, 1e6);
      if (config.Has("top_k")) result.top_k = std::max(0, config.Int("top_k", -1, 1 << 30));
      if (config.Has("top_p")) result.top_p = config.Number("top_p", 0, 1);
      if (config.Has("min_p")) result.min_p = config.Number("min_p", 0, 1);
      if (config.Has("repetition_penalty")) result.repetition_penalty = config.Positive("repetition_penalty");
    }
    RETURN_IF_ERROR(config.status());
  }
  std::ranges::sort(result.eos_tokens);
  result.eos_tokens.erase(std::ranges::unique(result.eos_tokens).begin(), result.eos_tokens.end());
  return result;
}

}  // namespace turnout
