#include "scheduler/kv_pages.h"

#include <algorithm>
#include <utility>

namespace turnout {

KvPages::KvPages(int page_tokens, std::span<const KvKind> kinds)
    : page_tokens_(page_tokens), tree_(static_cast<int>(kinds.size())) {
  for (const KvKind& kind : kinds) {
    kinds_.push_back({kind.window, PagePool(kind.pages), std::vector<PrefixTree::Node*>(kind.pages)});
  }
}

SequencePages KvPages::Open(std::string_view cache_key, std::span<const int32_t> tokens) {
  SequencePages sequence;
  sequence.tables.resize(kinds_.size());
  sequence.slid_out.resize(kinds_.size());
  sequence.tip = tree_.Root(cache_key);
  Extend(sequence, tokens);
  return sequence;
}

void KvPages::Extend(SequencePages& sequence, std::span<const int32_t> tokens) {
  while ((sequence.path.size() + 1) * page_tokens_ <= tokens.size()) {
    PrefixTree::Node* child =
        tree_.Child(sequence.tip, tokens.subspan(sequence.path.size() * page_tokens_, page_tokens_));
    tree_.Release(std::exchange(sequence.tip, child));
    sequence.path.push_back(child);
  }
}

void KvPages::Close(SequencePages& sequence) {
  tree_.Release(sequence.tip);
  sequence = {};
}

int KvPages::FirstVisiblePage(int kind, int position) const {
  const int window = kinds_[kind].window;
  return window == 0 ? 0 : std::max(0, position - window + 1) / page_tokens_;
}

int KvPages::CachedTokens(const SequencePages& sequence, int limit) const {
  // A hit needs, of each kind, every page that the next query sees. So a gap in what the candidate end sees
  // rules out all ends after the gap too, as they see back at least as far.
  int end = std::min<int>(limit / page_tokens_, sequence.path.size());
  for (int page = end - 1; page >= 0; --page) {
    bool is_seen = false;
    for (int kind = 0; kind < kinds_.size(); ++kind) {
      if (page < FirstVisiblePage(kind, end * page_tokens_)) continue;
      is_seen = true;
      if (sequence.path[page]->pages[kind] == PagePool::kNone) end = page;
    }
    if (!is_seen) break;
  }
  return end * page_tokens_;
}

bool KvPages::IsBeingWritten(const SequencePages& sequence, int position, int64_t step) const {
  return sequence.path[position / page_tokens_]->written_step == step;
}

bool KvPages::HasRoomToStart(const SequencePages& sequence, int cached, int end, int rows, int spare) const {
  for (int kind = 0; kind < kinds_.size(); ++kind) {
    const PagePool& pool = kinds_[kind].pool;
    const int window = kinds_[kind].window;
    const int first = FirstVisiblePage(kind, cached);
    int needed = PagesFor(end, page_tokens_) - first;
    if (window > 0) needed = std::min(needed, WindowPages(window, rows, page_tokens_));
    for (int page = first; page < cached / page_tokens_; ++page) {
      if (pool.held(sequence.path[page]->pages[kind])) --needed;
    }
    if (needed + spare > pool.available()) return false;
  }
  return true;
}

void KvPages::Attach(SequencePages& sequence, int cached) {
  sequence.published = cached / page_tokens_;
  for (int kind = 0; kind < kinds_.size(); ++kind) {
    std::vector<int32_t>& table = sequence.tables[kind];
    sequence.slid_out[kind] = FirstVisiblePage(kind, cached);
    table.assign(sequence.published, PagePool::kNone);
    for (int page = sequence.slid_out[kind]; page < sequence.published; ++page) {
      table[page] = sequence.path[page]->pages[kind];
      kinds_[kind].pool.Retain(table[page]);
    }
  }
}

bool KvPages::Reserve(SequencePages& sequence, int begin, int end, int64_t step) {
  const int pages = PagesFor(end, page_tokens_);
  const int missing = pages - static_cast<int>(sequence.tables[0].size());
  if (std::ranges::any_of(kinds_, [&](const Kind& kind) { return kind.pool.available() < missing; })) {
    return false;
  }
  for (int kind = 0; kind < kinds_.size(); ++kind) {
    for (int i = 0; i < missing; ++i) sequence.tables[kind].push_back(Allocate(kind));
  }
  const int named = std::min<int>(pages, sequence.path.size());
  for (int page = begin / page_tokens_; page < named; ++page) sequence.path[page]->written_step = step;
  return true;
}

void KvPages::Settle(SequencePages& sequence, int computed) {
  const int whole = std::min<int>(computed / page_tokens_, sequence.path.size());
  for (int kind = 0; kind < kinds_.size(); ++kind) {
    std::vector<int32_t>& table = sequence.tables[kind];
    int& slid_out = sequence.slid_out[kind];
    for (int page = std::max(sequence.published, slid_out); page < whole; ++page) {
      Publish(kind, sequence.path[page], table[page]);
    }
    for (const int first = FirstVisiblePage(kind, computed); slid_out < first; ++slid_out) {
      Release(kind, table[slid_out]);
    }
  }
  sequence.published = whole;
}

void KvPages::Detach(SequencePages& sequence, int computed) {
  Settle(sequence, computed);
  for (int kind = 0; kind < kinds_.size(); ++kind) {
    // Last page first, so that eviction shortens a prefix rather than cutting off its start.
    std::vector<int32_t>& table = sequence.tables[kind];
    for (int page = static_cast<int>(table.size()) - 1; page >= sequence.slid_out[kind]; --page) {
      Release(kind, table[page]);
    }
    table.clear();
  }
}

int32_t KvPages::Allocate(int kind) {
  const int32_t page = kinds_[kind].pool.Allocate();
  if (PrefixTree::Node* evicted = std::exchange(kinds_[kind].owners[page], nullptr)) {
    evicted->pages[kind] = PagePool::kNone;
    tree_.Release(evicted);
  }
  return page;
}

void KvPages::Release(int kind, int32_t& page) {
  kinds_[kind].pool.Release(page, /*keep=*/kinds_[kind].owners[page] != nullptr);
  page = PagePool::kNone;
}

void KvPages::Publish(int kind, PrefixTree::Node* node, int32_t& page) {
  if (node->pages[kind] == PagePool::kNone) {
    node->pages[kind] = page;
    kinds_[kind].owners[page] = node;
    PrefixTree::Retain(node);
    return;
  }
  // Another sequence computed the same bits, so one copy is enough.
  Release(kind, page);
  page = node->pages[kind];
  kinds_[kind].pool.Retain(page);
}

}  // namespace turnout
