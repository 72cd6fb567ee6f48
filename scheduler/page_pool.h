// The KV pages of one kind of layer: which are held, which are free, and which idle ones to evict first.
#pragma once

#include <cstdint>
#include <vector>

namespace turnout {

class PagePool {
 public:
  static constexpr int32_t kNone = -1;

  explicit PagePool(int pages);

  int size() const { return static_cast<int>(pages_.size()) - 1; }
  // Pages that nobody holds, whether free or idle.
  int available() const { return available_; }
  bool held(int32_t page) const { return pages_[page].holders > 0; }

  // Takes a free page if there is one, and otherwise the page that has been idle longest. One must be
  // available.
  int32_t Allocate();
  // Adds a holder to a held or idle page.
  void Retain(int32_t page);
  // When its last holder leaves, the page becomes idle if `keep`, and otherwise free.
  void Release(int32_t page, bool keep);

 private:
  struct Page {
    int32_t holders = 0;
    int32_t older = 0;  // Idle pages form a ring through the extra, last element of `pages_`.
    int32_t newer = 0;
  };

  std::vector<Page> pages_;
  std::vector<int32_t> free_;  // A stack, so that memory which was touched before is used again first.
  int available_;
};

}  // namespace turnout
