// The paged KV cache's books: a pool for each kind of layer, the sequences' page tables and the prefix cache.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "scheduler/page_pool.h"
#include "scheduler/prefix_tree.h"

namespace turnout {

struct KvKind {
  int window = 0;  // The tokens that a query sees, itself included; 0 is all.
  int pages = 0;
};

constexpr int PagesFor(int tokens, int page_tokens) { return (tokens + page_tokens - 1) / page_tokens; }

// The most pages that `rows` consecutive queries of a window layer can touch.
constexpr int WindowPages(int window, int rows, int page_tokens) {
  return PagesFor(window + rows - 2, page_tokens) + 1;
}

// One sequence's share of the cache. Only KvPages changes it.
struct SequencePages {
  std::vector<std::vector<int32_t>> tables;  // [kind][position / page_tokens]
  std::vector<int> slid_out;                 // For each kind, the leading table entries that hold no page.
  std::vector<PrefixTree::Node*> path;       // The nodes of the whole pages of known tokens.
  PrefixTree::Node* tip = nullptr;           // The last of `path` or its root; the one reference held.
  int published = 0;                         // Pages that were offered to, or came from, the prefix cache.
};

// Steps run in the order they were planned. So a page may be shared or used again as soon as the step that
// writes it has been planned, provided that the new use is in a later step.
class KvPages {
 public:
  KvPages(int page_tokens, std::span<const KvKind> kinds);

  // A sequence is opened once, and then holds pages between each Attach and Detach.
  SequencePages Open(std::string_view cache_key, std::span<const int32_t> tokens);
  // Notes tokens that were appended.
  void Extend(SequencePages& sequence, std::span<const int32_t> tokens);
  void Close(SequencePages& sequence);

  // The most leading tokens, up to `limit`, that the prefix cache can supply.
  int CachedTokens(const SequencePages& sequence, int limit) const;
  // Whether `step` writes the page of `position` for another sequence with the same tokens up to that page's
  // end.
  bool IsBeingWritten(const SequencePages& sequence, int position, int64_t step) const;
  // Whether the sequence could start at `cached` and reach `end` in slices of `rows`, leaving `spare` pages
  // of each kind.
  bool HasRoomToStart(const SequencePages& sequence, int cached, int end, int rows, int spare) const;
  void Attach(SequencePages& sequence, int cached);

  // Takes the pages for `step` to write positions [begin, end), or takes none and returns false.
  bool Reserve(SequencePages& sequence, int begin, int end, int64_t step);
  // Offers the whole pages before `computed` to the prefix cache, and lets go of those outside the windows.
  // The step being planned must not include the sequence, here or in Detach.
  void Settle(SequencePages& sequence, int computed);
  void Detach(SequencePages& sequence, int computed);

  int HeldPages(int kind) const { return kinds_[kind].pool.size() - kinds_[kind].pool.available(); }
  size_t PrefixNodes() const { return tree_.size(); }

 private:
  struct Kind {
    int window;
    PagePool pool;
    std::vector<PrefixTree::Node*> owners;  // For each page, the prefix that it is cached under, if any.
  };

  // The first page that a query at `position` reads.
  int FirstVisiblePage(int kind, int position) const;
  int32_t Allocate(int kind);
  void Release(int kind, int32_t& page);
  void Publish(int kind, PrefixTree::Node* node, int32_t& page);

  int page_tokens_;
  std::vector<Kind> kinds_;
  PrefixTree tree_;
};

}  // namespace turnout
