// Translates the bodies of OpenAI requests into requests of the public service, which checks their values.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "turnout/v1/inference.pb.h"

namespace turnout {

// What a request says about the form of its reply.
struct ReplyForm {
  bool chat = false;
  bool stream = false;
  bool include_usage = false;
  bool logprobs = false;
  bool token_ids = false;
  bool max_completion_tokens = false;  // The limit came under this name, so errors use it.
};

struct OpenAiRequest {
  v1::GenerateRequest generate;
  ReplyForm form;
};

absl::StatusOr<OpenAiRequest> ParseChatRequest(std::string_view body);
absl::StatusOr<OpenAiRequest> ParseCompletionRequest(std::string_view body);
absl::StatusOr<v1::TokenizeRequest> ParseTokenizeRequest(std::string_view body);
absl::StatusOr<v1::DetokenizeRequest> ParseDetokenizeRequest(std::string_view body);

// Gives a field that the service's error names the name that the client used.
absl::Status WithClientFieldNames(absl::Status error, const ReplyForm& form);

}  // namespace turnout
