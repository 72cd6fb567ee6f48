#include "model/text/added_tokens.h"

#include <utf8proc.h>

#include <algorithm>

#include "model/text/utf8.h"

namespace turnout {
namespace {

// Letters, marks, decimal and letter numbers, connectors such as '_', and the two joiners.
bool IsWordChar(char32_t c) {
  const utf8proc_category_t category = utf8proc_category(c);
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || c == 0x200C || c == 0x200D;
}

bool TouchesWord(std::string_view text, size_t begin, size_t end) {
  return (begin > 0 && IsWordChar(PreviousChar(text, begin))) ||
         (end < text.size() && IsWordChar(NextChar(text, end)));
}

}  // namespace

void AddedTokens::Add(const AddedToken& token) {
  if (token.content.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(token.content[0]));
  int32_t node = 0;
  for (const char byte : token.content) {
    node = children_.try_emplace({node, byte}, children_.size() + 1).first->second;
  }
  tokens_.try_emplace(node, token);
}

const AddedToken* AddedTokens::LongestPrefix(std::string_view text) const {
  const AddedToken* longest = nullptr;
  int32_t node = 0;
  for (const char byte : text) {
    const auto child = children_.find(std::pair(node, byte));
    if (child == children_.end()) break;
    node = child->second;
    if (const auto token = tokens_.find(node); token != tokens_.end()) longest = &token->second;
  }
  return longest;
}

std::vector<AddedTokens::Piece> AddedTokens::Split(const MarkedText& marked) const {
  const std::string_view text = marked.str();
  std::vector<Piece> pieces;
  size_t done = 0;
  for (size_t offset = 0; offset < text.size();) {
    const AddedToken* token =
        first_bytes_[static_cast<uint8_t>(text[offset])] ? LongestPrefix(text.substr(offset)) : nullptr;
    if (token == nullptr) {
      ++offset;
      continue;
    }
    size_t begin = offset;
    offset += token->content.size();
    // Only the ends count, because templates build tokens such as '<|' + role + '|>'.
    if (token->special && (marked.IsMarked(begin) || marked.IsMarked(offset - 1))) continue;
    if (token->single_word && TouchesWord(text, begin, offset)) continue;
    for (size_t at = begin; token->lstrip && at > done && IsWhiteSpace(PreviousChar(text, at));) begin = at;
    if (done < begin) pieces.push_back({.begin = done, .end = begin});
    pieces.push_back({.id = token->id});
    done = token->rstrip ? std::max(done, offset) : offset;
    for (size_t at = done; token->rstrip && at < text.size() && IsWhiteSpace(NextChar(text, at));) done = at;
  }
  if (done < text.size()) pieces.push_back({.begin = done, .end = text.size()});
  return pieces;
}

}  // namespace turnout
