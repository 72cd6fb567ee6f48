// Finds stop strings in streamed text, holding back whatever might be the start of one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace turnout {

// The stop string that is completed first wins, and the longest of those, so the result does not depend on
// how the text is cut into pieces. With valid UTF-8 going in, each returned piece is valid UTF-8.
class StopMatcher {
 public:
  // Empty strings are ignored.
  explicit StopMatcher(const std::vector<std::string>& stops);

  // Returns the text that is now safe to send. The stop string and all that follows it are dropped.
  std::string Add(std::string_view text);
  // Ends the stream and returns the text still held back.
  std::string Finish();

  bool stopped() const { return stopped_; }

 private:
  struct Stop {
    std::string text;
    std::vector<uint32_t> fallback;  // For each matched length, the longest proper prefix that ends there.
    size_t matched = 0;

    void Advance(char byte);
  };

  std::vector<Stop> stops_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace turnout
