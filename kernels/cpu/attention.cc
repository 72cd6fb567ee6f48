#include "kernels/cpu/attention.h"

#include <algorithm>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace turnout::cpu {
namespace {

// [page][KV head], each in the kernels' own layout.
struct PagedCache : KvCache {
  std::unique_ptr<AttentionKernels> kernels;
  int pages = 0;
  int64_t head_bytes = 0;
  int64_t page_bytes = 0;
  Memory memory;

  std::byte* Head(int page, int kv_head) const {
    return memory.get() + page * page_bytes + kv_head * head_bytes;
  }
};

// The norm's weight is as long as a head or as all of them.
void NormalizeHeads(const RowKernels& kernels, const Norm& norm, std::span<float> heads) {
  const std::span<const float> weight = Values(norm.weight);
  for (size_t first = 0; first < heads.size(); first += weight.size()) {
    kernels.Normalize(heads.subspan(first, weight.size()), weight.data(), norm.epsilon, &heads[first]);
  }
}

void RotateAndStore(CpuWorkspace& w, const AttentionOp& op, int row) {
  const auto [heads, kv_heads, dim] = op.heads;
  const std::span<float> qkv = w.qkv.First(row, (heads + 2 * kv_heads) * dim);
  const std::span<float> keys = qkv.subspan(heads * dim, kv_heads * dim);
  const std::span<float> values = qkv.last(kv_heads * dim);
  if (op.qk_norm != QkNorm::kNone) {
    NormalizeHeads(w.kernels, op.q_norm, qkv.first(heads * dim));
    NormalizeHeads(w.kernels, op.k_norm, keys);
  }
  if (op.clip > 0) {
    for (float& value : qkv) value = std::clamp(value, -op.clip, op.clip);
  }
  const SequenceSlice& sequence = *w.sequence_of_row[row];
  const int position = sequence.first_position + row - sequence.first_row;
  if (op.rotary_dim > 0) {
    const auto angles = Values(op.rope).subspan(int64_t{position} * op.rotary_dim, op.rotary_dim);
    for (int head = 0; head < heads + kv_heads; ++head) w.kernels.Rotate(angles, &qkv[head * dim]);
  }
  const auto& cache = static_cast<const PagedCache&>(*op.cache);
  const int page = sequence.pages[op.kind][position / kPageTokens];
  CHECK(page >= 0 && page < cache.pages) << "page " << page << " of " << cache.pages;
  for (int head = 0; head < kv_heads; ++head) {
    cache.kernels->Store(&keys[head * dim], &values[head * dim], dim, position % kPageTokens,
                         cache.Head(page, head));
  }
}

// Keeps each sequence from its first sampled row on, and closes the gaps.
void DropUnsampledRows(CpuWorkspace& w) {
  std::fill_n(w.place_of_row.begin(), w.rows, CpuWorkspace::kDropped);
  for (const Sample& sample : w.batch->samples) w.place_of_row[sample.row] = sample.row;
  w.rows = 0;
  for (const SequenceSlice& sequence : w.batch->sequences) {
    bool kept = false;
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      kept |= w.place_of_row[row] != CpuWorkspace::kDropped;
      if (!kept) continue;
      if (row != w.rows) std::copy_n(w.residual[row], w.shape.hidden, w.residual[w.rows]);
      w.place_of_row[row] = w.rows++;
    }
  }
}

}  // namespace

int64_t KvPageBytes(const KvShape& shape) {
  return int64_t{shape.kv_heads} * BestAttentionKernels(shape.format)->HeadBytes(shape.head_dim);
}

absl::StatusOr<std::unique_ptr<KvCache>> CreateKvCache(const KvShape& shape, int pages) {
  if (shape.head_dim > kMaxHeadDim) {
    return absl::InvalidArgumentError(absl::StrCat("the CPU back end takes heads of up to ", kMaxHeadDim,
                                                   " dimensions, not ", shape.head_dim));
  }
  auto cache = std::make_unique<PagedCache>();
  cache->kernels = BestAttentionKernels(shape.format);
  cache->pages = pages;
  cache->head_bytes = cache->kernels->HeadBytes(shape.head_dim);
  cache->page_bytes = KvPageBytes(shape);
  ASSIGN_OR_RETURN(cache->memory, Reserve(pages * cache->page_bytes));
  return cache;
}

void Project(CpuWorkspace& w, const AttentionOp& op) {
  w.Linear(
      Packed(op.qkv), op.bias, w.rows, [&](int row) { return w.normed[row]; },
      [&](const StripRow& product) {
        std::ranges::copy(product.values, w.qkv[product.operand] + product.first_column);
      });
  w.executor.ForEachRow(w.rows, [&](int row, int /*thread*/) { RotateAndStore(w, op, row); });
}

void Attend(CpuWorkspace& w, const AttentionOp& op) {
  const auto [heads, kv_heads, dim] = op.heads;
  const int group = heads / kv_heads;
  ThreadPool& pool = w.executor.pool();
  if (op.last_layer) DropUnsampledRows(w);
  // Queries share their reads of the cache, unless that would leave threads with nothing to do.
  const int block_queries = std::clamp(w.rows * heads / pool.threads(), 1, QueryBlock::kMaxQueries);
  w.attention_items.clear();
  for (const SequenceSlice& sequence : w.batch->sequences) {
    const auto places = std::span(w.place_of_row).subspan(sequence.first_row, sequence.rows);
    const auto dropped = static_cast<int>(std::ranges::count(places, CpuWorkspace::kDropped));
    const int queries = (sequence.rows - dropped) * group;
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
      for (int first = 0; first < queries; first += block_queries) {
        w.attention_items.push_back(
            {&sequence, dropped, kv_head, first, std::min(block_queries, queries - first)});
      }
    }
  }
  const auto& cache = static_cast<const PagedCache&>(*op.cache);
  pool.Run(static_cast<int>(w.attention_items.size()), [&](int index, int /*thread*/) {
    const AttentionItem& item = w.attention_items[index];
    const SequenceSlice& sequence = *item.sequence;
    const int first_head = item.kv_head * group;
    const int row = sequence.first_row + item.dropped_rows;
    cache.kernels->Attend({.first_query = item.first_query,
                           .queries = item.queries,
                           .heads_per_row = group,
                           .head_dim = op.heads.head_dim,
                           .first_position = sequence.first_position + item.dropped_rows,
                           .window = w.shape.windows[op.kind],
                           .scale = op.scale,
                           .q = w.qkv[row] + first_head * op.heads.head_dim,
                           .out = w.attended[w.place_of_row[row]] + first_head * op.heads.head_dim,
                           .sinks = op.sinks != nullptr ? &Values(op.sinks)[first_head] : nullptr,
                           .q_stride = w.qkv.stride(),
                           .out_stride = w.attended.stride(),
                           .cache = cache.Head(0, item.kv_head),
                           .page_bytes = cache.page_bytes,
                           .pages = sequence.pages[op.kind].data()});
  });
}

}  // namespace turnout::cpu
