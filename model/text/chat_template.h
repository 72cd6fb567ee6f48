// Turns a conversation into a prompt with the model's own Jinja chat template.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "model/text/marked_text.h"
#include "model/text/tokenizer.h"

namespace turnout {

// The parts are JSON text, because templates print objects in the order of their keys.
struct Conversation {
  // An array of messages as OpenAI clients send them. Before rendering, null fields are dropped, missing
  // content becomes "", a list of text parts is joined with line feeds, tool-call arguments given as a JSON
  // string are parsed, and the role "developer" becomes "system" unless the template mentions it.
  std::string messages_json;
  std::string tools_json;   // An array, or empty.
  std::string kwargs_json;  // An object of further template variables, or empty.
  bool add_generation_prompt = true;
  // Leaves the last message open, for the model to go on with. Overrides `add_generation_prompt`.
  bool continue_final_message = false;
  // Lets control-token text in the JSON above become control tokens, as it does in Transformers.
  bool parse_control_tokens = false;
  absl::Time now = absl::Now();  // For strftime_now, which prints local time.
};

// Immutable, so any number of threads may use one at once. Copies are cheap.
class ChatTemplate {
 public:
  // Reads chat_template.jinja, or else the template in tokenizer_config.json. For a model with neither, the
  // result has an empty source() and refuses every conversation. A template that cannot be parsed is an
  // error.
  static absl::StatusOr<ChatTemplate> Load(const std::filesystem::path& folder, const Tokenizer& tokenizer);
  static absl::StatusOr<ChatTemplate> FromSource(std::string source, const Tokenizer& tokenizer);
  // A plain "role: content" template, to go with Tokenizer::StandIn.
  static ChatTemplate StandIn(const Tokenizer& tokenizer);

  // Every failure, including the template's own raise_exception, is InvalidArgument.
  absl::StatusOr<MarkedText> Render(const Conversation& conversation) const;
  // Renders and tokenizes. BOS comes from the template alone, so it is never doubled.
  absl::StatusOr<std::vector<int32_t>> Encode(const Conversation& conversation) const;

  const std::string& source() const;

 private:
  struct Parts;

  explicit ChatTemplate(std::shared_ptr<const Parts> parts);

  std::shared_ptr<const Parts> parts_;
};

}  // namespace turnout
