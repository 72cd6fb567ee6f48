// Paged attention, with the QK-norm, rotation and KV store that come before it.
//
// Its recipe: keys are cut into segments of kSegmentTokens at absolute positions. Each segment has a softmax
// of its own, and segments are folded from left to right. The decode and prefill kernels share that
// arithmetic.
#pragma once

#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cuda/residual.h"
#include "kernels/cuda/runtime.h"
#include "kernels/operations.h"

namespace turnout::cuda {

inline constexpr int kSegmentPages = 4;
inline constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
inline constexpr int kMaxHeadDim = 256;
// Queries (rows times the heads that share a KV head) in a prefill block, and heads in a decode block.
inline constexpr int kPrefillQueries = 128;
inline constexpr int kDecodeHeads = 16;

// The size that kernels are compiled for; smaller heads are filled up with zeros.
constexpr int PaddedHeadDim(int head_dim) {
  return head_dim <= 64 ? 64 : head_dim <= 96 ? 96 : head_dim <= 128 ? 128 : kMaxHeadDim;
}

// One page of one head.
TURNOUT_HOST_DEVICE constexpr int HeadPageBytes(KvFormat format, int padded_dim) {
  return 2 * kPageTokens * (format == KvFormat::kInt8 ? padded_dim + 4 : 2 * padded_dim);
}

// The first position that a query sees.
TURNOUT_HOST_DEVICE constexpr int WindowStart(int position, int window) {
  return window > 0 && position >= window ? position + 1 - window : 0;
}

// Some segments of a sequence that has one row in the step.
struct alignas(16) DecodeItem {
  int row = 0;
  int position = 0;
  int table =
      0;  // pages[table + position / kPageTokens] is a position's page, for every segment that it sees.
  int first_segment = 0;
  int end_segment = 0;  // 0 pads the list.
  // If the row has several items, they leave partial results, numbered from `first_partial`, for the last to
  // fold.
  int row_items = 1;
  int first_partial = 0;
};

// kPrefillQueries queries of a longer slice.
struct PrefillItem {
  int first_row = 0;  // These three describe the whole slice.
  int rows = 0;
  int first_position = 0;
  int table = 0;
  int first_query = 0;
};

// A row of a longer slice.
struct PrefillRow {
  int row = 0;
  int position = 0;
  int page = 0;
};

struct AttentionParams {
  HeadShape heads;
  const uint16_t* qkv = nullptr;  // [rows][heads + 2 kv_heads][head_dim] bf16
  QkNorm qk_norm = QkNorm::kNone;
  NormParams q_norm;
  NormParams k_norm;
  float clip = 0;
  const float* rope = nullptr;
  int rotary_dim = 0;
  float scale = 0;
  const float* sinks = nullptr;
  int window = 0;

  KvFormat kv_format = KvFormat::kBf16;
  char* cache = nullptr;  // [page][kv head] head pages
  const int32_t* pages = nullptr;

  const DecodeItem* decode_items = nullptr;
  int decode_count = 0;
  float* partials = nullptr;  // [partial][head][PartialFloats]
  int* counters = nullptr;    // Zeros, [rows][heads].

  const PrefillRow* prefill_rows = nullptr;
  int prefill_row_count = 0;
  const PrefillItem* prefill_items = nullptr;
  int prefill_count = 0;
  uint16_t* queries = nullptr;  // Scratch, [rows][heads][padded head_dim] bf16.

  uint16_t* attended = nullptr;  // [rows][heads][head_dim] bf16

  TURNOUT_HOST_DEVICE int group() const { return heads.heads / heads.kv_heads; }
};

TURNOUT_HOST_DEVICE constexpr int PartialFloats(int padded_dim) { return padded_dim + 4; }

void LaunchDecodeAttention(Stream& stream, const AttentionParams& params);
void LaunchPrefillAttention(Stream& stream, const AttentionParams& params);

}  // namespace turnout::cuda
