// Divides the memory for KV between the kinds of layer, and fits the context to it.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "scheduler/kv_pages.h"

namespace turnout {

struct KvDemand {
  struct Kind {
    int window = 0;
    int64_t page_bytes = 0;  // Over all the layers of this kind.
  };

  std::vector<Kind> kinds;
  int page_tokens = 0;
  int context_tokens = 0;
  int step_rows = 0;
  int max_running = 0;
  int64_t budget_bytes = 0;
  int64_t kv_tokens = 0;  // If not 0, the size asked for, which must be within the budget.
};

struct KvLayout {
  std::vector<KvKind> kinds;
  int64_t kv_tokens = 0;
  int context_tokens = 0;  // At most `kv_tokens`, so that any valid request can finish.
  int64_t bytes = 0;
};

absl::StatusOr<KvLayout> PlanKvLayout(const KvDemand& demand);

}  // namespace turnout
