#include "server/cluster/served_model.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/status/status_macros.h"
#include "model/text/utf8.h"

namespace turnout {

absl::StatusOr<std::shared_ptr<const ServedModel>> LoadServedModel(const std::filesystem::path& folder,
                                                                   std::string name,
                                                                   bool tokenizer_optional) {
  if (!IsValidUtf8(name)) return absl::InvalidArgumentError("The served model's name is not valid UTF-8");
  ASSIGN_OR_RETURN(GenerationConfig generation, ReadGenerationConfig(folder));
  absl::StatusOr<Tokenizer> tokenizer = Tokenizer::Load(folder);
  const bool stand_in = tokenizer_optional && absl::IsNotFound(tokenizer.status());
  if (stand_in) {
    ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(folder));
    tokenizer = Tokenizer::StandIn(spec.vocab);
  }
  RETURN_IF_ERROR(tokenizer.status());
  ASSIGN_OR_RETURN(ChatTemplate chat_template,
                   stand_in ? ChatTemplate::StandIn(*tokenizer) : ChatTemplate::Load(folder, *tokenizer));
  if (const auto eos = tokenizer->eos_id(); eos && !absl::c_linear_search(generation.eos_tokens, *eos)) {
    generation.eos_tokens.push_back(*eos);
  }
  return std::make_shared<const ServedModel>(ServedModel{.name = std::move(name),
                                                         .tokenizer = *std::move(tokenizer),
                                                         .chat_template = std::move(chat_template),
                                                         .generation = std::move(generation)});
}

}  // namespace turnout
