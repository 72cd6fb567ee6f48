// What the coordinator knows of a model: everything but its weights.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace turnout {

class ServedModel;

// Reads the tokenizer, the chat template and the sampling defaults. With `tokenizer_optional`, a folder with
// no tokenizer.json gives a model that takes token ids only.
absl::StatusOr<std::shared_ptr<const ServedModel>> LoadServedModel(const std::filesystem::path& folder,
                                                                   std::string name, bool tokenizer_optional);

}  // namespace turnout
