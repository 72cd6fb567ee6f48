#include "model/text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdint>

namespace turnout {
namespace {

bool IsContinuation(char byte) { return (byte & 0xC0) == 0x80; }

struct Sequence {
  size_t length;  // What the first byte announces; 0 if it cannot start a character.
  size_t good;    // How many bytes fit that announcement; at least 1.

  bool complete() const { return good == length; }
};

// utf8proc does not tell where a broken character ends, which replacing and streaming both need.
Sequence ScanSequence(std::string_view bytes) {
  const uint8_t lead = bytes[0];
  if (lead < 0x80) return {1, 1};
  if (lead < 0xC2 || lead > 0xF4) return {0, 1};
  Sequence sequence{lead < 0xE0 ? 2u : (lead < 0xF0 ? 3u : 4u), 1};
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : (lead == 0xF0 ? 0x90 : 0x80);
  uint8_t high = lead == 0xED ? 0x9F : (lead == 0xF4 ? 0x8F : 0xBF);
  for (; sequence.good < std::min(sequence.length, bytes.size()); ++sequence.good, low = 0x80, high = 0xBF) {
    const uint8_t byte = bytes[sequence.good];
    if (byte < low || byte > high) break;
  }
  return sequence;
}

}  // namespace

bool IsValidUtf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const Sequence sequence = ScanSequence(bytes);
    if (!sequence.complete()) return false;
    bytes.remove_prefix(sequence.good);
  }
  return true;
}

std::string ToValidUtf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const Sequence sequence = ScanSequence(bytes);
    text.append(sequence.complete() ? bytes.substr(0, sequence.good) : "\uFFFD");
    bytes.remove_prefix(sequence.good);
  }
  return text;
}

size_t UnfinishedUtf8Bytes(std::string_view bytes) {
  for (size_t count = 1; count <= std::min<size_t>(3, bytes.size()); ++count) {
    const Sequence sequence = ScanSequence(bytes.substr(bytes.size() - count));
    if (sequence.good == count && sequence.length > count) return count;
  }
  return 0;
}

char32_t NextChar(std::string_view text, size_t& offset) {
  utf8proc_int32_t c = 0;
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  offset += std::max<utf8proc_ssize_t>(1, utf8proc_iterate(bytes + offset, text.size() - offset, &c));
  return c;
}

char32_t PreviousChar(std::string_view text, size_t& offset) {
  --offset;
  while (offset > 0 && IsContinuation(text[offset])) --offset;
  size_t start = offset;
  return NextChar(text, start);
}

size_t CountChars(std::string_view text) { return text.size() - std::ranges::count_if(text, IsContinuation); }

std::string CharToUtf8(char32_t c) {
  uint8_t bytes[4];
  return {bytes, bytes + utf8proc_encode_char(c, bytes)};
}

bool IsWhiteSpace(char32_t c) {
  const utf8proc_category_t category = utf8proc_category(c);
  return (c >= '\t' && c <= '\r') || c == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
         category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

}  // namespace turnout
