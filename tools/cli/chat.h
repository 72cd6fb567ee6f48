// `turnout chat`: a conversation with a running server, a line a turn.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"

namespace turnout {

struct ChatOptions {
  std::string target = "127.0.0.1:50051";
  std::string api_key;
  std::string system;
  std::optional<float> temperature;
  std::optional<int> max_tokens;
};

// Reads standard input to its end. At a terminal a failed turn is reported and forgotten; otherwise it is
// the result.
absl::Status Chat(const ChatOptions& options);

}  // namespace turnout
