#include "scheduler/kv_budget.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace turnout {
namespace {

// Bounds the books of a tiny model on a large machine. It is 32 Mi tokens in pages of 32.
constexpr int64_t kMaxPages = 1 << 20;
// A prefix needs only its last window to be hit, so window pools get this fraction of the full pool for
// caching.
constexpr int kWindowCacheDivisor = 8;

// The layout in which layers that see everything have `pages`.
KvLayout LayoutWith(const KvDemand& demand, int pages) {
  const bool has_full_kind =
      std::ranges::any_of(demand.kinds, [](const auto& kind) { return kind.window == 0; });
  KvLayout layout;
  layout.kv_tokens = int64_t{pages} * demand.page_tokens;
  layout.context_tokens = static_cast<int>(std::min<int64_t>(demand.context_tokens, layout.kv_tokens));
  for (const KvDemand::Kind& kind : demand.kinds) {
    int64_t kind_pages = pages;
    if (kind.window > 0 && has_full_kind) {
      const int64_t each_running = WindowPages(kind.window, 1, demand.page_tokens) + 1;
      const int64_t live = demand.max_running * each_running + PagesFor(demand.step_rows, demand.page_tokens);
      kind_pages = std::clamp<int64_t>(live, pages / kWindowCacheDivisor, pages);
    }
    layout.kinds.push_back({.window = kind.window, .pages = static_cast<int>(kind_pages)});
    layout.bytes += kind_pages * kind.page_bytes;
  }
  return layout;
}

}  // namespace

absl::StatusOr<KvLayout> PlanKvLayout(const KvDemand& demand) {
  int fits = 0;
  for (int stride = kMaxPages; stride > 0; stride /= 2) {
    if (fits + stride <= kMaxPages && LayoutWith(demand, fits + stride).bytes <= demand.budget_bytes) {
      fits += stride;
    }
  }
  const int64_t most_tokens = int64_t{fits} * demand.page_tokens;
  if (fits == 0 || demand.kv_tokens > most_tokens) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("a KV cache of %d tokens does not fit: the %d MiB left after the weights hold %d",
                        std::max<int64_t>(demand.kv_tokens, demand.page_tokens),
                        std::max<int64_t>(demand.budget_bytes, 0) >> 20, most_tokens));
  }
  if (demand.kv_tokens == 0) return LayoutWith(demand, fits);
  return LayoutWith(demand, PagesFor(static_cast<int>(demand.kv_tokens), demand.page_tokens));
}

}  // namespace turnout
