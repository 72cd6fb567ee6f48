// Names each token prefix that ends at a page boundary, so that equal prefixes can share KV pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"

namespace turnout {

// Nodes are found by their parent and their exact contents, so a hash collision costs time and never shares a
// page. Each cache key has a root of its own. A node lives while anything refers to it.
class PrefixTree {
 public:
  struct Node;
  using Key = std::pair<Node*, std::string>;  // The parent, and the bytes of a page's tokens or a cache key.

  struct Node {
    std::vector<int32_t> pages;  // For each kind of layer, the page that holds these tokens, if one does.
    int64_t written_step = -1;   // The latest step to write any of these positions.
    int references = 0;
    const Key* key = nullptr;
  };

  explicit PrefixTree(int kinds) : kinds_(kinds) {}

  // These find or make a node, and give the caller a reference to it.
  Node* Root(std::string_view cache_key);
  Node* Child(Node* parent, std::span<const int32_t> tokens);

  static void Retain(Node* node) { ++node->references; }
  void Release(Node* node);

  size_t size() const { return nodes_.size(); }

 private:
  Node* Intern(Key key);

  int kinds_;
  std::unordered_map<Key, Node, absl::Hash<Key>> nodes_;
};

}  // namespace turnout
