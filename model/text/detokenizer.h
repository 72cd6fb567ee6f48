// Decodes tokens one at a time into pieces of valid UTF-8.
#pragma once

#include <cstdint>
#include <string>

#include "model/text/tokenizer.h"

namespace turnout {

struct DetokenizerOptions {
  bool skip_special_tokens = true;
  // Set when the output goes on from earlier text, as in a completion, so that a first space is kept.
  bool continues_text = false;
};

// Unless `continues_text` is set, the joined pieces equal Tokenizer::Decode of the same ids.
class Detokenizer {
 public:
  explicit Detokenizer(Tokenizer tokenizer, DetokenizerOptions options = {});

  // Returns the text that `id` completes, which is empty in the middle of a character.
  std::string Add(int32_t id);
  // Ends the stream. Returns U+FFFD if a character was left unfinished, and otherwise nothing.
  std::string Finish();

 private:
  Tokenizer tokenizer_;
  bool skip_special_tokens_;
  bool strip_next_space_;
  std::string unfinished_;
};

}  // namespace turnout
