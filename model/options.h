// How a model is to be held, and what that costs in bytes, known without loading it.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "model/spec.h"

namespace turnout {

// [layer] the experts held, in rising order. A layer's list may be empty.
using ExpertSet = std::vector<std::vector<int>>;

struct ModelOptions {
  // Nothing keeps the checkpoint's precision. Experts that are stored as MXFP4 stay so under any setting.
  std::optional<WeightFormat> weights;
  KvFormat kv = KvFormat::kBf16;
  int context = 0;         // Positions served; 0 is the model's limit.
  int sampled_tokens = 0;  // The tokenizer's size: rows of the head past it are never sampled. 0 is all.
  float capacity_factor = 1.25F;
  bool synthetic_weights = false;    // Random weights, the same in every process, from config.json alone.
  bool attention_side = true;        // Everything but the experts.
  std::optional<ExpertSet> experts;  // Nothing is all of them; ExpertSet{} is none.
};

// Refuses options that the model cannot meet, such as a longer context or other experts than it has.
absl::Status CheckOptions(const ModelSpec& spec, const ModelOptions& options);

// "auto", "bf16", "int8" or "int4".
absl::StatusOr<std::optional<WeightFormat>> ParseWeightFormat(std::string_view name);
// "auto", "bf16" or "int8".
absl::StatusOr<KvFormat> ParseKvFormat(std::string_view name);

// The format of each group of matrices under a setting of `ModelOptions::weights`.
struct MatrixFormats {
  WeightFormat embedding;  // When it is not also the head.
  WeightFormat head;
  WeightFormat attention;
  WeightFormat experts;
};
MatrixFormats ChooseFormats(const ModelSpec& spec, std::optional<WeightFormat> weights);

// The experts that `options` holds in `layer`.
std::vector<int> HeldExperts(const ModelSpec& spec, const ModelOptions& options, int layer);

// Packed weights, without a back end's padding.
int64_t AttentionSideBytes(const ModelSpec& spec, std::optional<WeightFormat> weights);
int64_t BytesPerExpert(const ModelSpec& spec, std::optional<WeightFormat> weights, int layer);
int64_t WeightBytes(const ModelSpec& spec, const ModelOptions& options);  // Of the parts held.

// [kind] the bytes of one page, over all layers of that kind.
std::vector<int64_t> KvPageBytesByKind(const ModelSpec& spec, KvFormat format, const Backend& backend);

}  // namespace turnout
