#include "model/text/detokenizer.h"

#include <string_view>
#include <utility>

#include "absl/strings/strip.h"
#include "model/text/utf8.h"

namespace turnout {

Detokenizer::Detokenizer(Tokenizer tokenizer, DetokenizerOptions options)
    : tokenizer_(std::move(tokenizer)),
      skip_special_tokens_(options.skip_special_tokens),
      strip_next_space_(tokenizer_.strips_leading_space() && !options.continues_text) {}

std::string Detokenizer::Add(int32_t id) {
  std::string_view bytes = tokenizer_.TokenBytes(id);
  if (bytes.empty() || (skip_special_tokens_ && tokenizer_.IsSpecial(id))) return {};
  if (std::exchange(strip_next_space_, false)) absl::ConsumePrefix(&bytes, " ");
  unfinished_.append(bytes);
  const size_t finished = unfinished_.size() - UnfinishedUtf8Bytes(unfinished_);
  std::string text = ToValidUtf8(std::string_view(unfinished_).substr(0, finished));
  unfinished_.erase(0, finished);
  return text;
}

std::string Detokenizer::Finish() { return ToValidUtf8(std::exchange(unfinished_, {})); }

}  // namespace turnout
