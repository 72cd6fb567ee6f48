#include "scheduler/page_pool.h"

#include <numeric>

#include "absl/log/check.h"

namespace turnout {

PagePool::PagePool(int pages) : pages_(pages + 1), free_(pages), available_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
  pages_.back().older = pages_.back().newer = pages;
}

int32_t PagePool::Allocate() {
  CHECK_GT(available_, 0);
  if (free_.empty()) {
    const int32_t oldest = pages_.back().newer;
    Retain(oldest);
    return oldest;
  }
  const int32_t page = free_.back();
  free_.pop_back();
  pages_[page].holders = 1;
  --available_;
  return page;
}

void PagePool::Retain(int32_t page) {
  Page& entry = pages_[page];
  if (entry.holders++ > 0) return;
  pages_[entry.older].newer = entry.newer;
  pages_[entry.newer].older = entry.older;
  --available_;
}

void PagePool::Release(int32_t page, bool keep) {
  Page& entry = pages_[page];
  CHECK_GT(entry.holders, 0);
  if (--entry.holders > 0) return;
  ++available_;
  if (!keep) {
    free_.push_back(page);
    return;
  }
  entry.older = pages_.back().older;
  entry.newer = size();
  pages_[entry.older].newer = page;
  pages_.back().older = page;
}

}  // namespace turnout
