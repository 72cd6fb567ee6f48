#include "scheduler/prefix_tree.h"

#include "scheduler/page_pool.h"

namespace turnout {

PrefixTree::Node* PrefixTree::Root(std::string_view cache_key) {
  return Intern({nullptr, std::string(cache_key)});
}

PrefixTree::Node* PrefixTree::Child(Node* parent, std::span<const int32_t> tokens) {
  return Intern({parent, std::string(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes())});
}

PrefixTree::Node* PrefixTree::Intern(Key key) {
  const auto [entry, is_new] = nodes_.try_emplace(std::move(key));
  Node* node = &entry->second;
  if (is_new) {
    node->key = &entry->first;
    node->pages.assign(kinds_, PagePool::kNone);
    if (node->key->first != nullptr) Retain(node->key->first);
  }
  Retain(node);
  return node;
}

void PrefixTree::Release(Node* node) {
  while (node != nullptr && --node->references == 0) {
    Node* parent = node->key->first;
    nodes_.erase(nodes_.find(*node->key));
    node = parent;
  }
}

}  // namespace turnout
