// Byte-pair encoding of single words.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "model/text/tokenizer_spec.h"

namespace turnout {

// How byte-level vocabularies spell a byte.
std::string ByteLevelSpelling(uint8_t byte);
// The bytes that a byte-level token stands for, unless it has a character outside that alphabet.
std::optional<std::string> ByteLevelBytes(std::string_view token);
// How vocabularies with byte fallback spell a byte.
std::string ByteFallbackSpelling(uint8_t byte);

class Bpe {
 public:
  // Working memory for one thread, reused from word to word.
  class Scratch {
    friend class Bpe;

    struct Symbol {
      int32_t id;  // Negative once merged into its left neighbour.
      int32_t previous;
      int32_t next;
      uint32_t rank;  // Of the merge with its right neighbour.
      int32_t merged_id;
    };

    std::vector<Symbol> symbols;
    std::vector<uint64_t> queue;  // A min-heap of (rank, position).
    std::string spelling;
  };

  explicit Bpe(BpeSpec spec);

  // Appends the tokens of `word`, in time n log n.
  void Encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;

  std::optional<int32_t> Find(std::string_view token) const;
  const absl::flat_hash_map<std::string, int32_t>& vocab() const { return spec_.vocab; }

 private:
  struct Rule {
    uint32_t rank;
    int32_t result;
  };

  void AppendCharacters(std::string_view word, std::vector<int32_t>& ids) const;
  bool AppendFallback(std::string_view character, std::vector<int32_t>& ids) const;
  // Merges ids[begin...] in place.
  void Merge(size_t begin, Scratch& scratch, std::vector<int32_t>& ids) const;

  BpeSpec spec_;
  absl::flat_hash_map<std::pair<int32_t, int32_t>, Rule> rules_;
  std::array<std::string, 256> byte_spellings_;
  std::array<std::optional<int32_t>, 256> byte_ids_;
  std::array<std::optional<int32_t>, 256> fallback_ids_;
};

}  // namespace turnout
