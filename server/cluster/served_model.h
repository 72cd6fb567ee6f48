// What the coordinator knows of a model: everything but its weights.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "model/config.h"
#include "model/text/chat_template.h"
#include "model/text/tokenizer.h"

namespace turnout {

struct ServedModel {
  std::string name;
  Tokenizer tokenizer;
  ChatTemplate chat_template;
  GenerationConfig generation;  // Its `eos_tokens` include the tokenizer's.
};

// Reads the tokenizer, the chat template and the sampling defaults. With `tokenizer_optional`, a folder with
// no tokenizer.json gets a stand-in tokenizer and template.
absl::StatusOr<std::shared_ptr<const ServedModel>> LoadServedModel(const std::filesystem::path& folder,
                                                                   std::string name, bool tokenizer_optional);

}  // namespace turnout
