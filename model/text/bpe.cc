#include "model/text/bpe.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "absl/strings/str_format.h"
#include "model/text/utf8.h"

namespace turnout {
namespace {

constexpr uint32_t kNoMerge = std::numeric_limits<uint32_t>::max();

// Printable Latin-1 bytes stand for themselves, and the other 68 take the characters from U+0100 on.
struct ByteAlphabet {
  std::array<char32_t, 256> characters{};
  std::array<int, 256 + 68> bytes{};

  constexpr ByteAlphabet() {
    bytes.fill(-1);
    char32_t spare = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      characters[byte] = printable ? byte : spare++;
      bytes[characters[byte]] = byte;
    }
  }
};
constexpr ByteAlphabet kAlphabet;

}  // namespace

std::string ByteLevelSpelling(uint8_t byte) { return CharToUtf8(kAlphabet.characters[byte]); }

std::optional<std::string> ByteLevelBytes(std::string_view token) {
  std::string bytes;
  for (size_t offset = 0; offset < token.size();) {
    const char32_t c = NextChar(token, offset);
    if (c >= kAlphabet.bytes.size() || kAlphabet.bytes[c] < 0) return std::nullopt;
    bytes.push_back(static_cast<char>(kAlphabet.bytes[c]));
  }
  return bytes;
}

std::string ByteFallbackSpelling(uint8_t byte) { return absl::StrFormat("<0x%02X>", byte); }

Bpe::Bpe(BpeSpec spec) : spec_(std::move(spec)) {
  rules_.reserve(spec_.merges.size());
  uint32_t rank = 0;
  for (const BpeSpec::Merge& merge : std::exchange(spec_.merges, {})) {
    rules_[{merge.left, merge.right}] = {rank++, merge.result};
  }
  for (int byte = 0; byte < 256; ++byte) {
    byte_spellings_[byte] =
        spec_.byte_level ? ByteLevelSpelling(byte) : std::string(1, static_cast<char>(byte));
    byte_ids_[byte] = Find(byte_spellings_[byte]);
    if (spec_.byte_fallback) fallback_ids_[byte] = Find(ByteFallbackSpelling(byte));
  }
}

std::optional<int32_t> Bpe::Find(std::string_view token) const {
  const auto found = spec_.vocab.find(token);
  return found == spec_.vocab.end() ? std::nullopt : std::optional(found->second);
}

void Bpe::Encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  if (spec_.ignore_merges) {
    scratch.spelling.clear();
    for (const uint8_t byte : word) scratch.spelling += byte_spellings_[byte];
    if (const std::optional<int32_t> id = Find(scratch.spelling)) return ids.push_back(*id);
  }
  const size_t begin = ids.size();
  AppendCharacters(word, ids);
  if (ids.size() - begin > 1) Merge(begin, scratch, ids);
}

void Bpe::AppendCharacters(std::string_view word, std::vector<int32_t>& ids) const {
  bool unk_pending = false;
  const auto flush_unk = [&] {
    if (std::exchange(unk_pending, false)) ids.push_back(*spec_.unk_id);
  };
  for (size_t offset = 0; offset < word.size();) {
    const size_t start = offset;
    const uint8_t byte = word[start];
    std::string_view character = byte_spellings_[byte];
    std::optional<int32_t> id = byte_ids_[byte];
    if (spec_.byte_level || byte < 0x80) {
      ++offset;
    } else {
      NextChar(word, offset);
      character = word.substr(start, offset - start);
      id = Find(character);
    }
    if (id) {
      flush_unk();
      ids.push_back(*id);
    } else if (!AppendFallback(character, ids) && spec_.unk_id) {
      if (!spec_.fuse_unk) flush_unk();
      unk_pending = true;
    }
  }
  flush_unk();
}

bool Bpe::AppendFallback(std::string_view character, std::vector<int32_t>& ids) const {
  if (!std::ranges::all_of(character, [&](uint8_t byte) { return fallback_ids_[byte].has_value(); }))
    return false;
  for (const uint8_t byte : character) ids.push_back(*fallback_ids_[byte]);
  return true;
}

void Bpe::Merge(size_t begin, Scratch& scratch, std::vector<int32_t>& ids) const {
  const auto count = static_cast<int32_t>(ids.size() - begin);
  std::vector<Scratch::Symbol>& symbols = scratch.symbols;
  std::vector<uint64_t>& queue = scratch.queue;
  symbols.resize(count);
  for (int32_t i = 0; i < count; ++i) symbols[i] = {.id = ids[begin + i], .previous = i - 1, .next = i + 1};

  const auto offer = [&](int32_t position) {
    Scratch::Symbol& symbol = symbols[position];
    symbol.rank = kNoMerge;
    if (symbol.next == count) return;
    const auto rule = rules_.find(std::pair(symbol.id, symbols[symbol.next].id));
    if (rule == rules_.end()) return;
    symbol.rank = rule->second.rank;
    symbol.merged_id = rule->second.result;
    queue.push_back(uint64_t{symbol.rank} << 32 | position);
    std::ranges::push_heap(queue, std::greater());
  };
  for (int32_t i = 0; i < count; ++i) offer(i);

  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater());
    const uint32_t rank = queue.back() >> 32;
    const auto position = static_cast<int32_t>(queue.back());
    queue.pop_back();
    Scratch::Symbol& left = symbols[position];
    if (left.id < 0 || left.rank != rank) continue;  // A neighbour has changed since this was offered.
    Scratch::Symbol& right = symbols[left.next];
    left.id = left.merged_id;
    left.next = right.next;
    right.id = -1;
    if (left.next < count) symbols[left.next].previous = position;
    offer(position);
    if (left.previous >= 0) offer(left.previous);
  }

  ids.resize(begin);
  for (int32_t i = 0; i < count; i = symbols[i].next) ids.push_back(symbols[i].id);
}

}  // namespace turnout
