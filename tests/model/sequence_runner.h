// Runs one sequence through a forward pass, for tests.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "absl/status/status_macros.h"
#include "model/forward.h"

namespace turnout {

// [position][token]. Steps alternate between a chunk that straddles pages and a single row, so that both
// prefill and decode are used.
inline absl::StatusOr<std::vector<float>> SequenceLogits(const Model& model, Experts& experts,
                                                         std::span<const int32_t> tokens) {
  constexpr int kChunk = 45;
  const int length = static_cast<int>(tokens.size());
  std::vector<int32_t> pages(CeilDiv(length, kPageTokens));
  std::iota(pages.rbegin(), pages.rend(), 0);
  const size_t kinds = model.spec().windows.size();
  ASSIGN_OR_RETURN(const KvCaches caches, model.CreateKvCaches(std::vector<int>(kinds, pages.size())));
  ASSIGN_OR_RETURN(const auto pass, ForwardPass::Create(model, caches, experts, {kChunk, 1, kChunk}));
  std::vector<float> all;
  for (int step = 0, first = 0; first < length; ++step) {
    const int rows = std::min(step % 2 == 0 ? kChunk : 1, length - first);
    Batch batch = {
        .tokens = {tokens.begin() + first, tokens.begin() + first + rows},
        .sequences = {{.rows = rows, .first_position = first, .pages = std::vector(kinds, pages)}}};
    for (int row = 0; row < rows; ++row) batch.samples.push_back({.row = row});
    RETURN_IF_ERROR(pass->Run(batch));
    RETURN_IF_ERROR(pass->Finish().status());
    ASSIGN_OR_RETURN(const std::vector<float> logits, pass->ReadLogits());
    all.insert(all.end(), logits.begin(), logits.end());
    first += rows;
  }
  return all;
}

}  // namespace turnout
