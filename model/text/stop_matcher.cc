#include "model/text/stop_matcher.h"

#include <algorithm>
#include <utility>

namespace turnout {

// Knuth-Morris-Pratt, so that a long stop string costs no more for each byte than a short one.
void StopMatcher::Stop::Advance(char byte) {
  while (matched > 0 && text[matched] != byte) matched = fallback[matched];
  if (text[matched] == byte) ++matched;
}

StopMatcher::StopMatcher(const std::vector<std::string>& stops) {
  for (const std::string& text : stops) {
    if (text.empty()) continue;
    Stop stop{.text = text, .fallback = {0, 0}};
    for (size_t i = 1; i < text.size(); ++i) {
      stop.Advance(text[i]);
      stop.fallback.push_back(stop.matched);
    }
    stop.matched = 0;
    stops_.push_back(std::move(stop));
  }
}

std::string StopMatcher::Add(std::string_view text) {
  if (stopped_) return {};
  if (stops_.empty()) return std::string(text);
  for (const char byte : text) {
    held_.push_back(byte);
    size_t longest = 0;
    for (Stop& stop : stops_) {
      stop.Advance(byte);
      if (stop.matched == stop.text.size()) longest = std::max(longest, stop.matched);
    }
    if (longest > 0) {
      stopped_ = true;
      held_.resize(held_.size() - longest);
      return Finish();
    }
  }
  const size_t hold = std::ranges::max_element(stops_, {}, &Stop::matched)->matched;
  std::string safe = held_.substr(0, held_.size() - hold);
  held_.erase(0, safe.size());
  return safe;
}

std::string StopMatcher::Finish() {
  for (Stop& stop : stops_) stop.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace turnout
