// Turns text into token ids and back, as a model's tokenizer.json describes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "model/text/marked_text.h"

namespace turnout {

// Immutable, so any number of threads may use one at once. Copies are cheap and share their tables.
class Tokenizer {
 public:
  // Reads tokenizer.json, and the names of special tokens from tokenizer_config.json and
  // special_tokens_map.json. NotFound if the folder has no tokenizer.json.
  static absl::StatusOr<Tokenizer> Load(const std::filesystem::path& folder);

  // For a model that has no tokenizer. Each byte of text is one token, and every id has printable text.
  static Tokenizer StandIn(int32_t vocab_size);

  // `add_special_tokens` adds what the tokenizer puts around a text, such as BOS. Fails on invalid UTF-8.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text, bool add_special_tokens) const;
  // The same, but control-token text that starts or ends with a marked byte is encoded as ordinary text.
  absl::StatusOr<std::vector<int32_t>> Encode(const MarkedText& text, bool add_special_tokens) const;

  // Always valid UTF-8: broken characters become U+FFFD. To decode a stream, see Detokenizer.
  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // The bytes that a token adds in the middle of a text, which may be part of a character. Empty for an
  // id that the tokenizer lacks, since models often pad their vocabulary.
  std::string_view TokenBytes(int32_t id) const;
  // Whether `id` is a control token.
  bool IsSpecial(int32_t id) const;
  // Looks up a token by its spelling in tokenizer.json.
  std::optional<int32_t> FindToken(std::string_view token) const;

  // One more than the highest id.
  int32_t vocab_size() const;
  // Spellings by role: "bos_token", "eos_token", "pad_token", "unk_token" and so on, where the model has
  // them.
  const std::map<std::string, std::string>& named_tokens() const;
  std::optional<int32_t> eos_id() const;
  // Whether encoding puts a space before a text, which decoding must take off again.
  bool strips_leading_space() const;

 private:
  struct Tables;

  explicit Tokenizer(std::shared_ptr<const Tables> tables);

  std::shared_ptr<const Tables> tables_;
};

}  // namespace turnout
