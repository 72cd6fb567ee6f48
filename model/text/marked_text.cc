#include "model/text/marked_text.h"

#include <algorithm>
#include <utility>

namespace turnout {

MarkedText::MarkedText(std::string text, bool marked) : text_(std::move(text)) {
  if (marked) Mark(0, text_.size());
}

bool MarkedText::IsMarked(size_t offset) const {
  const auto mark = FirstMarkEndingAfter(offset);
  return mark != marks_.end() && mark->begin <= offset;
}

void MarkedText::Append(std::string_view text, bool marked) {
  if (marked) Mark(text_.size(), text_.size() + text.size());
  text_.append(text);
}

void MarkedText::Append(const MarkedText& other, size_t begin, size_t end) {
  end = std::min(end, other.size());
  if (begin >= end) return;
  for (auto mark = other.FirstMarkEndingAfter(begin); mark != other.marks_.end() && mark->begin < end;
       ++mark) {
    Mark(size() + std::max(mark->begin, begin) - begin, size() + std::min(mark->end, end) - begin);
  }
  text_.append(other.text_, begin, end - begin);
}

MarkedText MarkedText::Slice(size_t begin, size_t end) const {
  MarkedText slice;
  slice.Append(*this, begin, end);
  return slice;
}

MarkedText MarkedText::Replace(std::string_view from, const MarkedText& to, size_t limit) const {
  MarkedText result;
  size_t done = 0;
  for (size_t at; limit > 0 && (at = text_.find(from, done)) != std::string::npos; --limit) {
    result.Append(*this, done, at);
    // What stands in for a request's text is still the request's.
    if (IsMarked(at)) {
      result.Append(to.str(), true);
    } else {
      result.Append(to);
    }
    done = at + from.size();
  }
  result.Append(*this, done);
  return result;
}

void MarkedText::Mark(size_t begin, size_t end) {
  if (begin == end) return;
  if (!marks_.empty() && marks_.back().end == begin) {
    marks_.back().end = end;
  } else {
    marks_.push_back({begin, end});
  }
}

std::vector<MarkedText::Range>::const_iterator MarkedText::FirstMarkEndingAfter(size_t offset) const {
  return std::ranges::upper_bound(marks_, offset, {}, &Range::end);
}

}  // namespace turnout
