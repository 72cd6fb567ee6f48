#include "scheduler/placement.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"

namespace turnout {

Placement PlaceExperts(const std::vector<std::vector<int64_t>>& expert_bytes, int workers) {
  CHECK_GT(workers, 0);
  std::vector<std::pair<int64_t, int64_t>> loads(workers);  // Bytes in this layer, and bytes in all.
  Placement placement;
  for (const std::vector<int64_t>& layer : expert_bytes) {
    for (auto& load : loads) load.first = 0;
    std::vector<int>& homes = placement.emplace_back();
    for (const int64_t bytes : layer) {
      const auto lightest = std::ranges::min_element(loads);
      lightest->first += bytes;
      lightest->second += bytes;
      homes.push_back(static_cast<int>(lightest - loads.begin()));
    }
  }
  return placement;
}

std::vector<std::vector<int>> ExpertsOf(const Placement& placement, int worker) {
  std::vector<std::vector<int>> held(placement.size());
  for (int layer = 0; layer < placement.size(); ++layer) {
    for (int expert = 0; expert < placement[layer].size(); ++expert) {
      if (placement[layer][expert] == worker) held[layer].push_back(expert);
    }
  }
  return held;
}

}  // namespace turnout
