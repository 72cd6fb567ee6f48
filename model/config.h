// Reads a model folder's config.json and generation_config.json, in the Transformers 4 and 5 layouts.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "model/spec.h"

namespace turnout {

// Needs config.json alone. A family or setting that Turnout cannot honour is an error that names it.
absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& folder);

// What the model's makers recommend.
struct GenerationConfig {
  std::vector<int32_t> eos_tokens;  // Those of both files, sorted.
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
};

// generation_config.json may be absent.
absl::StatusOr<GenerationConfig> ReadGenerationConfig(const std::filesystem::path& folder);

}  // namespace turnout
