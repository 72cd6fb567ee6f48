// A string that remembers which of its bytes came from a request, so that they never become control tokens.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace turnout {

class MarkedText {
 public:
  MarkedText() = default;
  explicit MarkedText(std::string text, bool marked = false);

  const std::string& str() const { return text_; }
  size_t size() const { return text_.size(); }
  bool empty() const { return text_.empty(); }
  bool has_marks() const { return !marks_.empty(); }
  bool IsMarked(size_t offset) const;

  void Append(std::string_view text, bool marked = false);
  // Appends bytes [begin, end) of `other`, which must be another object, with their marks.
  void Append(const MarkedText& other, size_t begin = 0, size_t end = std::string::npos);
  MarkedText Slice(size_t begin, size_t end) const;
  // A copy with the first `limit` occurrences of `from`, which must not be empty, replaced.
  MarkedText Replace(std::string_view from, const MarkedText& to, size_t limit = std::string::npos) const;

 private:
  struct Range {
    size_t begin;
    size_t end;
  };

  void Mark(size_t begin, size_t end);
  std::vector<Range>::const_iterator FirstMarkEndingAfter(size_t offset) const;

  std::string text_;
  std::vector<Range> marks_;  // Sorted, and never touching.
};

}  // namespace turnout
