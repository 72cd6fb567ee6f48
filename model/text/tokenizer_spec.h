// What a model's tokenizer files say, as plain data.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "model/text/regex.h"

namespace turnout {

struct AddedToken {
  int32_t id = 0;
  std::string content;
  bool special = false;
  bool normalized = false;   // Looked for after normalisation instead of before.
  bool single_word = false;  // Not matched next to a word character.
  bool lstrip = false;       // Swallows the white space on its left.
  bool rstrip = false;
};

struct NfcStep {};
struct PrependStep {
  std::string text;
};
struct ReplaceStep {
  std::string from;
  std::string to;
};
using NormalizerStep = std::variant<NfcStep, PrependStep, ReplaceStep>;

// Cuts a piece at both ends of each match.
struct SplitStep {
  Regex regex;
  bool keep_matches = true;
  bool keep_gaps = true;
};
// Spells each space as `space`, and may put one in front of a piece that has none.
struct SpaceStep {
  enum class Prepend { kNever, kFirstPiece, kAlways };

  std::string space;
  Prepend prepend = Prepend::kNever;
};
using PreTokenizerStep = std::variant<SplitStep, SpaceStep>;

struct BpeSpec {
  struct Merge {
    int32_t left;
    int32_t right;
    int32_t result;
  };

  absl::flat_hash_map<std::string, int32_t> vocab;
  std::vector<Merge> merges;  // Best first.
  std::optional<int32_t> unk_id;
  bool fuse_unk = false;
  bool byte_level = false;     // The vocabulary spells each byte as one printable character.
  bool byte_fallback = false;  // A character outside the vocabulary becomes tokens like <0xE2>.
  bool ignore_merges = false;  // A word that is in the vocabulary is taken whole.
};

struct DecoderSpec {
  std::vector<ReplaceStep> replacements;
  bool byte_level = false;
  bool byte_fallback = false;
  bool strip_leading_space = false;
};

struct TokenizerSpec {
  std::vector<AddedToken> added_tokens;
  std::vector<NormalizerStep> normalizer;
  std::vector<PreTokenizerStep> pre_tokenizer;
  BpeSpec bpe;
  std::vector<int32_t> prefix_ids;  // What `add_special_tokens` adds.
  std::vector<int32_t> suffix_ids;
  DecoderSpec decoder;
  std::map<std::string, std::string> named_tokens;
};

// Whatever TokenizerSpec cannot express is an error that names it.
absl::StatusOr<TokenizerSpec> ReadTokenizerSpec(const std::filesystem::path& folder);

// Returns Jinja sources by name; the main one is "default". Empty if the model has none.
absl::StatusOr<std::map<std::string, std::string>> ReadChatTemplates(const std::filesystem::path& folder);

}  // namespace turnout
