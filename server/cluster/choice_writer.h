// Turns one sequence's token events into the pieces of a choice: text, reasoning, echo and logprobs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/text/detokenizer.h"
#include "model/text/stop_matcher.h"
#include "model/text/tokenizer.h"
#include "server/engine/token_backend.h"
#include "turnout/v1/inference.pb.h"

namespace turnout {

class ChoiceWriter {
 public:
  // `prompt` is the one of the request's prompts that choice `index` continues, and `tokens` its tokens.
  ChoiceWriter(const Tokenizer& tokenizer, const v1::GenerateRequest& request, const v1::Prompt& prompt,
               std::span<const int32_t> tokens, int index);

  // Takes any event but an error, and returns nothing if it only scores part of the prompt. The piece with a
  // finish reason is the last, which with a stop string comes before the sequence's last event.
  std::optional<v1::Choice> Add(TokenEvent event);

  int generated_tokens() const { return generated_tokens_; }

 private:
  // Where the output stands in relation to a <think> block.
  enum class Part { kBeforeThinking, kThinking, kAnswer };

  struct Echo {
    std::optional<std::string> text;  // As the caller wrote it, if it was text.
    std::vector<int32_t> tokens;
    std::vector<SampleResult> scores;  // From the second token on.
  };

  void FindThinkingBlock(std::span<const int32_t> prompt);
  void WriteEcho(v1::Choice& piece);
  void WriteToken(int32_t token, const SampleResult* score, v1::Choice& piece) const;
  void DecodeToken(int32_t token, v1::Choice& piece);
  void WriteText(std::string text, v1::Choice& piece);

  Tokenizer tokenizer_;
  Detokenizer detokenizer_;
  StopMatcher stop_matcher_;
  int index_;
  int min_tokens_;
  bool logprobs_;
  std::optional<Echo> echo_;  // Until it is written.

  Part part_ = Part::kAnswer;
  int32_t think_open_ = -1;
  int32_t think_close_ = -1;
  bool skip_line_feeds_ = false;  // Those that follow a tag are markup.

  int generated_tokens_ = 0;
  int text_chars_ = 0;  // Counts what the stop matcher holds back too.
};

}  // namespace turnout
