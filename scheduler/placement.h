// Decides which worker holds each expert.
#pragma once

#include <cstdint>
#include <vector>

namespace turnout {

// placement[layer][expert] is a worker's index.
using Placement = std::vector<std::vector<int>>;

// `expert_bytes` is [layer][expert]. Layers run one after another, so each is spread as evenly as it can be;
// what does not divide, such as a dense layer, goes to the workers that hold the fewest bytes.
Placement PlaceExperts(const std::vector<std::vector<int64_t>>& expert_bytes, int workers);

// [layer]: the experts placed on `worker`, in ascending order.
std::vector<std::vector<int>> ExpertsOf(const Placement& placement, int worker);

}  // namespace turnout
