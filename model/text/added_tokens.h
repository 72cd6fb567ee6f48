// Finds a tokenizer's added tokens in text, which take precedence over its splitting and merging.
#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "model/text/marked_text.h"
#include "model/text/tokenizer_spec.h"

namespace turnout {

class AddedTokens {
 public:
  // An added token, or the bytes [begin, end) between two of them.
  struct Piece {
    std::optional<int32_t> id;
    size_t begin = 0;
    size_t end = 0;
  };

  void Add(const AddedToken& token);

  // Takes the leftmost match, and the longest there. A special token with a marked end is left as text.
  std::vector<Piece> Split(const MarkedText& text) const;

 private:
  const AddedToken* LongestPrefix(std::string_view text) const;

  // A trie whose root is node 0.
  absl::flat_hash_map<std::pair<int32_t, char>, int32_t> children_;
  absl::flat_hash_map<int32_t, AddedToken> tokens_;
  std::bitset<256> first_bytes_;
};

}  // namespace turnout
