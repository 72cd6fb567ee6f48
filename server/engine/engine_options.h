// An engine's sizes and bounds.
#pragma once

#include <cstdint>
#include <optional>

namespace turnout {

struct EngineOptions {
  int64_t kv_tokens = 0;  // 0 is half of the host memory left after the weights, or most of a GPU's.
  int step_rows = 0;      // 0, here and in the next, is what the back end recommends.
  int step_samples = 0;
  int max_requests = 4096;  // Running plus queued.
  // Whether a step starts before the last has finished. By default, where that keeps the device busy.
  std::optional<bool> plan_ahead;
};

}  // namespace turnout
