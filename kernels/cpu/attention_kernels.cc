// Paged attention. Positions are cut into segments at fixed places; each has a softmax of its own, and they
// are folded from left to right. A masked slot adds exactly zero, so a query's result does not depend on
// which others share its tile.
#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

#include "kernels/batch.h"
#include "kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention_kernels.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "kernels/cpu/pair_products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace turnout::cpu::HWY_NAMESPACE {
namespace {

// Long enough to hide the cost of a fold, and short enough that 16-bit weights times bytes sum within 32
// bits.
constexpr int kSegmentPages = 8;
constexpr int kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int kTileVectors = 2;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTileQueries = kLanes == 16 ? 8 : 5;
constexpr int kUnrolledTerms = 8;  // Of a dot product. Every tile width is a multiple of it.
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// One head of one page: keys [dim / 2][token][2], values [token / 2][dim][2], and for int8 a scale for each
// key and then for each value. Dimensions are padded with zeros to whole tiles.
template <typename Pairs>
struct HeadLayout {
  using Stored = Pairs::Stored;
  static constexpr bool kScaled = std::is_same_v<Pairs, Int8Pairs>;

  explicit HeadLayout(int head_dim)
      : dims(RoundUp(head_dim, kTileColumns)),
        values(dims * kPageTokens * sizeof(Stored)),
        key_scales(2 * values),
        value_scales(key_scales + kPageTokens * sizeof(float)),
        bytes(kScaled ? value_scales + kPageTokens * sizeof(float) : key_scales) {}

  int dims;
  int values;  // This and the rest are in bytes.
  int key_scales;
  int value_scales;
  int bytes;
};

// The state of one block of queries on its way through the segments. Scores are in powers of two.
template <typename Pairs>
class BlockAttention {
  using Factor = Pairs::Factor;
  using Stored = Pairs::Stored;
  static constexpr bool kScaled = HeadLayout<Pairs>::kScaled;

 public:
  explicit BlockAttention(const QueryBlock& block) : block_(block), layout_(block.head_dim) {}

  void Run() {
    for (int i = 0; i < block_.queries; ++i) StartQuery(i);
    const int end = queries_[block_.queries - 1].end;
    for (int start = queries_[0].begin / kSegmentTokens * kSegmentTokens; start < end;
         start += kSegmentTokens) {
      ForEachTile<kTileQueries>(block_.queries, [&](int /*tile*/, int first, auto count)
                                                    HWY_ATTR { AttendSegment<count>(first, start); });
    }
    for (int i = 0; i < block_.queries; ++i) {
      const float inverse = 1 / queries_[i].mass;
      const float* total = Total(i);
      float* out = block_.out + Offset(i, block_.out_stride);
      for (int d = 0; d < block_.head_dim; ++d) out[d] = total[d] * inverse;
    }
  }

 private:
  struct Query {
    int begin;  // The positions that it sees.
    int end;
    float scale;
    float highest;  // Score so far.
    float mass;     // Relative to `highest`, as its total is.
  };
  // total = total * kept + the segment's sum * added.
  struct Fold {
    float kept;
    float added;
  };
  // The pages of a segment that a tile sees.
  struct Pages {
    int first_position;
    int count;
    const std::byte* heads[kSegmentPages + 1];  // The last is only fetched.
  };

  int64_t Offset(int i, int64_t row_stride) const {
    const int query = block_.first_query + i;
    return query / block_.heads_per_row * row_stride + query % block_.heads_per_row * block_.head_dim;
  }
  Factor* Factors(int i) { return factors_ + i * layout_.dims; }
  float* Total(int i) { return totals_ + i * layout_.dims; }

  void StartQuery(int i) {
    const int number = block_.first_query + i;
    Query& query = queries_[i];
    query.end = block_.first_position + number / block_.heads_per_row + 1;
    query.begin = block_.window > 0 ? std::max(0, query.end - block_.window) : 0;
    float* padded = Total(i);
    std::fill(std::copy_n(block_.q + Offset(i, block_.q_stride), block_.head_dim, padded), Total(i + 1),
              0.0F);
    query.scale = Pairs::Encode(padded, layout_.dims, Factors(i)) * block_.scale * kLog2E;
    std::fill(Total(i), Total(i + 1), 0.0F);
    const bool has_sink = block_.sinks != nullptr;
    query.highest = has_sink ? block_.sinks[number % block_.heads_per_row] * kLog2E : kMinusInfinity;
    query.mass = has_sink ? 1 : 0;
  }

  template <int kQueries>
  void AttendSegment(int first, int start) {
    const int last_end = queries_[first + kQueries - 1].end;
    const int begin = std::max(start, queries_[first].begin);
    const int end = std::min(start + kSegmentTokens, last_end);
    if (begin >= end) return;
    const int first_page = begin / kPageTokens;
    Pages pages;
    pages.first_position = first_page * kPageTokens;
    pages.count = CeilDiv(end, kPageTokens) - first_page;
    for (int p = 0; p <= pages.count; ++p) {
      const int page = std::min(first_page + p, (last_end - 1) / kPageTokens);
      pages.heads[p] = block_.cache + block_.pages[page] * block_.page_bytes;
    }
    Score<kQueries>(first, pages);
    Fold folds[kQueries];
    for (int i = 0; i < kQueries; ++i) folds[i] = Weigh(queries_[first + i], pages, scores_[i], weights_[i]);
    AddValues<kQueries>(first, pages, folds);
  }

  template <int kQueries>
  HWY_NOINLINE HWY_FLATTEN void Score(int first, const Pages& pages) {
    const Factor* rows[kQueries];
    TURNOUT_UNROLL
    for (int i = 0; i < kQueries; ++i) rows[i] = Factors(first + i);
    const int64_t dims = layout_.dims;
    for (int p = 0; p < pages.count; ++p) {
      const auto* scales = reinterpret_cast<const float*>(pages.heads[p] + layout_.key_scales);
      for (int slot = 0; slot < kPageTokens; slot += kTileColumns) {
        const Stored* keys = reinterpret_cast<const Stored*>(pages.heads[p]) + 2 * slot;
        typename Pairs::Sum sums[kQueries][kTileVectors];
        ForTile<kQueries, kTileVectors>([&](int i, int v) HWY_ATTR { sums[i][v] = Pairs::Zero(); });
        // Pages lie apart, so the processor cannot guess the next. The first tile of queries fetches it.
        const Stored* fetch = reinterpret_cast<const Stored*>(pages.heads[p + 1]) + 2 * slot * dims;
        for (int64_t d = 0; d < dims; d += kUnrolledTerms) {
          if (first == 0) FetchShare(fetch + 2 * kTileColumns * d);
          TURNOUT_UNROLL
          for (int i = 0; i < kUnrolledTerms; i += 2)
            Pairs::Accumulate(rows, d + i, keys + (d + i) * kPageTokens, sums);
        }
        ForTile<kQueries, kTileVectors>([&](int i, int v) HWY_ATTR {
          F32 score = hn::Mul(Pairs::ToFloat(sums[i][v]), hn::Set(kF32, queries_[first + i].scale));
          if constexpr (kScaled) score = hn::Mul(score, hn::LoadU(kF32, scales + slot + v * kLanes));
          hn::Store(score, kF32, &scores_[i][p * kPageTokens + slot + v * kLanes]);
        });
      }
    }
  }

  // As many keys as one turn of the loop reads, and as many values.
  static HWY_INLINE void FetchShare(const Stored* from) {
    TURNOUT_UNROLL
    for (size_t i = 0; i < 2 * kUnrolledTerms * kTileColumns; i += kFetchBytes / sizeof(Stored))
      hwy::Prefetch(from + i);
  }

  // Turns one query's scores into the weights of the values, and adds their mass to its state.
  HWY_NOINLINE Fold Weigh(Query& query, const Pages& pages, float* scores, Factor* weights) const {
    const int count = pages.count * kPageTokens;
    const int begin = std::clamp(query.begin - pages.first_position, 0, count);
    const int end = std::clamp(query.end - pages.first_position, 0, count);
    if (begin >= end) {
      std::memset(static_cast<void*>(weights), 0, count * sizeof(Factor));
      return {1, 0};
    }
    std::fill(scores, scores + begin, kMinusInfinity);
    std::fill(scores + end, scores + count, kMinusInfinity);
    F32 highest = hn::Set(kF32, kMinusInfinity);
    for (int i = 0; i < count; i += kTileColumns) {
      highest = hn::Max(highest, hn::Max(hn::Load(kF32, scores + i), hn::Load(kF32, scores + i + kLanes)));
    }
    highest = hn::MaxOfLanes(kF32, highest);
    F32 mass = hn::Zero(kF32);
    for (int p = 0; p < pages.count; ++p) {
      const auto* scales = reinterpret_cast<const float*>(pages.heads[p] + layout_.value_scales);
      TURNOUT_UNROLL
      for (int slot = 0; slot < kPageTokens; slot += kLanes) {
        float* at = scores + p * kPageTokens + slot;
        const F32 weight = Exp2(hn::Sub(hn::Load(kF32, at), highest));
        mass = hn::Add(mass, weight);
        hn::Store(kScaled ? hn::Mul(weight, hn::LoadU(kF32, scales + slot)) : weight, kF32, at);
      }
    }
    const float weight_scale = Pairs::Encode(scores, count, weights);

    const F32 before = hn::Set(kF32, query.highest);
    const F32 after = hn::Max(before, highest);
    const float kept = hn::GetLane(Exp2(hn::Sub(before, after)));
    const float added = hn::GetLane(Exp2(hn::Sub(highest, after)));
    query.highest = hn::GetLane(after);
    query.mass = query.mass * kept + hn::ReduceSum(kF32, mass) * added;
    return {kept, added * weight_scale};
  }

  template <int kQueries>
  HWY_NOINLINE HWY_FLATTEN void AddValues(int first, const Pages& pages, const Fold* folds) {
    const Factor* rows[kQueries];
    TURNOUT_UNROLL
    for (int i = 0; i < kQueries; ++i) rows[i] = weights_[i];
    const int64_t dims = layout_.dims;
    for (int d = 0; d < dims; d += kTileColumns) {
      typename Pairs::Sum sums[kQueries][kTileVectors];
      ForTile<kQueries, kTileVectors>([&](int i, int v) HWY_ATTR { sums[i][v] = Pairs::Zero(); });
      for (int64_t p = 0; p < pages.count; ++p) {
        const Stored* values = reinterpret_cast<const Stored*>(pages.heads[p] + layout_.values) + 2 * d;
        for (int64_t slot = 0; slot < kPageTokens; slot += kUnrolledTerms) {
          TURNOUT_UNROLL
          for (int i = 0; i < kUnrolledTerms; i += 2, values += 2 * dims)
            Pairs::Accumulate(rows, p * kPageTokens + slot + i, values, sums);
        }
      }
      ForTile<kQueries, kTileVectors>([&](int i, int v) HWY_ATTR {
        float* total = Total(first + i) + d + v * kLanes;
        const F32 kept = hn::Mul(hn::Load(kF32, total), hn::Set(kF32, folds[i].kept));
        hn::Store(hn::MulAdd(Pairs::ToFloat(sums[i][v]), hn::Set(kF32, folds[i].added), kept), kF32, total);
      });
    }
  }

  HWY_ALIGN float scores_[kTileQueries][kSegmentTokens];
  HWY_ALIGN Factor weights_[kTileQueries][kSegmentTokens];
  HWY_ALIGN Factor factors_[QueryBlock::kMaxQueries * kMaxHeadDim];
  HWY_ALIGN float totals_[QueryBlock::kMaxQueries * kMaxHeadDim];
  Query queries_[QueryBlock::kMaxQueries] = {};
  const QueryBlock& block_;
  const HeadLayout<Pairs> layout_;
};

template <typename Pairs>
class FormatKernels final : public AttentionKernels {
  using Stored = Pairs::Stored;

 public:
  int HeadBytes(int head_dim) const override { return HeadLayout<Pairs>(head_dim).bytes; }

  void Store(const float* key, const float* value, int head_dim, int slot, std::byte* head) const override {
    const HeadLayout<Pairs> layout(head_dim);
    float padded[kMaxHeadDim];
    Stored stored[kMaxHeadDim];
    const auto encode = [&](int scales_offset) HWY_ATTR {
      if constexpr (HeadLayout<Pairs>::kScaled) {
        reinterpret_cast<float*>(head + scales_offset)[slot] = Quantize(padded, layout.dims, stored);
      } else {
        for (int d = 0; d < layout.dims; ++d) stored[d] = ToBf16(padded[d]);
      }
    };

    std::fill(std::copy_n(key, head_dim, padded), padded + layout.dims, 0.0F);
    encode(layout.key_scales);
    Stored* keys = reinterpret_cast<Stored*>(head) + 2 * slot;
    for (int d = 0; d < layout.dims; d += 2)
      std::memcpy(keys + d * kPageTokens, stored + d, 2 * sizeof(Stored));

    // A masked slot's value is multiplied by zero, so it must be finite, whatever the page's last user left.
    for (int d = 0; d < head_dim; ++d) padded[d] = std::fabs(value[d]) < 1e38F ? value[d] : 0;
    encode(layout.value_scales);
    Stored* values = reinterpret_cast<Stored*>(head + layout.values) + slot / 2 * 2 * layout.dims + slot % 2;
    for (int d = 0; d < layout.dims; ++d) values[2 * d] = stored[d];
  }

  void Attend(const QueryBlock& block) const override { BlockAttention<Pairs>(block).Run(); }
};

std::unique_ptr<AttentionKernels> MakeAttentionKernels(KvFormat format) {
  if (format == KvFormat::kInt8) return std::make_unique<FormatKernels<Int8Pairs>>();
  return std::make_unique<FormatKernels<Bf16Pairs>>();
}

}  // namespace
}  // namespace turnout::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace turnout::cpu {

HWY_EXPORT(MakeAttentionKernels);

std::unique_ptr<AttentionKernels> BestAttentionKernels(KvFormat format) {
  return HWY_DYNAMIC_DISPATCH(MakeAttentionKernels)(format);
}

}  // namespace turnout::cpu
#endif
