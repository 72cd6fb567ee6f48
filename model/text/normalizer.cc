#include "model/text/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "model/text/utf8.h"

namespace turnout {
namespace {

// The tokenizers package normalises with the tables of Unicode 9, and models were trained on its output.
// These later characters take part in utf8proc's reordering or composition, and must be left alone.
constexpr std::pair<char32_t, char32_t> kNewerRanges[] = {
    {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},   {0x0C3C, 0x0C3C},
    {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},   {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},
    {0xA82C, 0xA82C},   {0x105C0, 0x105FF}, {0x10D00, 0x10D8F}, {0x10E80, 0x10FFF}, {0x11070, 0x11070},
    {0x1133B, 0x1133B}, {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x1184F}, {0x11900, 0x11AAF},
    {0x11D00, 0x11F5F}, {0x16100, 0x1613F}, {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E6FF},
};

bool IsNewer(char32_t c) {
  const auto* range = std::ranges::lower_bound(kNewerRanges, c, {}, &std::pair<char32_t, char32_t>::second);
  return range != std::end(kNewerRanges) && range->first <= c;
}

int CombiningClass(utf8proc_int32_t c) { return utf8proc_get_property(c)->combining_class; }

std::string Compose(std::string_view text) {
  std::vector<utf8proc_int32_t> chars;
  for (size_t offset = 0; offset < text.size();) {
    utf8proc_int32_t parts[4];  // No canonical decomposition is longer.
    const auto count = utf8proc_decompose_char(NextChar(text, offset), parts, 4, UTF8PROC_DECOMPOSE, nullptr);
    chars.insert(chars.end(), parts, parts + count);
  }
  // utf8proc_NFC would sort combining marks in quadratic time.
  for (auto run = chars.begin(); (run = std::find_if(run, chars.end(), CombiningClass)) != chars.end();) {
    const auto end = std::find_if_not(run, chars.end(), CombiningClass);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, CombiningClass);
    run = end;
  }
  chars.push_back(0);  // Room for the terminator that re-encoding writes.
  const auto size = utf8proc_reencode(chars.data(), chars.size() - 1,
                                      static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE));
  return std::string(reinterpret_cast<const char*>(chars.data()), size);
}

MarkedText Apply(const NfcStep&, const MarkedText& text) {
  const std::string_view bytes = text.str();
  MarkedText result;
  size_t copied = 0;
  const auto compose = [&](size_t begin, size_t end) {
    const std::string composed = Compose(bytes.substr(begin, end - begin));
    if (composed == bytes.substr(begin, end - begin)) return;
    result.Append(text, copied, begin);
    result.Append(composed, text.IsMarked(end - 1));
    copied = end;
  };
  // A character below U+0300 is already composed and never joins what precedes it, so it starts a stretch.
  size_t stretch = 0;
  bool may_change = false;
  for (size_t offset = 0; offset < bytes.size();) {
    const size_t start = offset;
    const char32_t c = NextChar(bytes, offset);
    if (c >= 0x300 && !IsNewer(c)) {
      may_change = true;
      continue;
    }
    if (std::exchange(may_change, false)) compose(stretch, start);
    stretch = c < 0x300 ? start : offset;
  }
  if (may_change) compose(stretch, bytes.size());
  result.Append(text, copied);
  return result;
}

MarkedText Apply(const PrependStep& step, const MarkedText& text) {
  if (text.empty()) return text;
  MarkedText result(step.text, text.IsMarked(0));
  result.Append(text);
  return result;
}

MarkedText Apply(const ReplaceStep& step, const MarkedText& text) {
  return text.Replace(step.from, MarkedText(step.to));
}

}  // namespace

MarkedText Normalize(std::span<const NormalizerStep> steps, MarkedText text) {
  for (const NormalizerStep& step : steps)
    text = std::visit([&](const auto& s) { return Apply(s, text); }, step);
  return text;
}

}  // namespace turnout
