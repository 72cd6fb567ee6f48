// Attention for slices of several rows: one kernel stores their keys and values, and one attends, with 16
// queries to a warp and each segment staged in shared memory.
#include "kernels/cuda/segment_softmax.h"

namespace turnout::cuda {
namespace {

constexpr int kStoreThreads = 256;
constexpr int kThreads = 2 * kPrefillQueries;
// The output of more dimensions than this would not fit in registers; further blocks take the rest.
constexpr int kMaxOutputDims = 128;

template <typename Page>
TURNOUT_KERNEL(kStoreThreads, 2)
StoreKernel(TURNOUT_PARAMS(AttentionParams) p) {
  const int heads = p.heads.heads + 2 * p.heads.kv_heads;
  const int jobs = p.prefill_row_count * heads;
  const int wanted = blockIdx.x * (kStoreThreads / kHeadLanes) + Thread() / kHeadLanes;
  const int job = min(wanted, jobs - 1);
  const PrefillRow at = p.prefill_rows[job / heads];
  WaitForPreviousKernel();
  StartNextKernel();
  PrepareAndStore<Page>(p, at, job % heads, wanted < jobs,
                        p.queries + (int64_t{at.row} * p.heads.heads + job % heads) * Page::kDim);
}

// Kept in shared memory, since registers are scarce.
struct Query {
  int index;  // In [rows][heads].
  bool exists;
  VisibleKeys keys;
};

TURNOUT_DEVICE int OwnQuery(int half) { return 16 * Warp() + 8 * half + Quad(); }

template <typename Page>
struct PrefillShared {
  static constexpr int kOutputUnits = std::min(Page::kDim, kMaxOutputDims) / 8;
  static constexpr int kOutputParts = Page::kUnits / kOutputUnits;

  alignas(16) typename Page::Stored keys[kSegmentPages][Page::kUnits][32];
  alignas(16) typename Page::Stored values[kSegmentPages][kOutputUnits][32];
  alignas(16) float scales[kSegmentPages][2 * kPageTokens];
  Query queries[kPrefillQueries];
};

// Two warps copy each page.
constexpr int kPageThreads = kThreads / kSegmentPages;

template <int kBytes>
TURNOUT_DEVICE void CopyFromPage(void* shared, const char* source, bool exists) {
  TURNOUT_UNROLL
  for (int offset = 0; offset < kBytes; offset += 16 * kPageThreads) {
    const int own = offset + Thread() % kPageThreads * 16;
    if (own < kBytes) CopyAsync(static_cast<char*>(shared) + own, source + own, exists);
  }
}

template <typename Page>
TURNOUT_DEVICE void ScoreSegment(const PrefillShared<Page>& shared, const uint16_t* queries,
                                 PageScores (&scores)[kSegmentPages]) {
  const auto query = [&](int half, int block) {
    return As<uint4>(queries + shared.queries[OwnQuery(half)].index * Page::kDim + 32 * block +
                     8 * QuadLane());
  };
  TURNOUT_UNROLL
  for (int block = 0; block < Page::kDim / 32; ++block) {
    const uint4 query0 = query(0, block);
    const uint4 query1 = query(1, block);
    TURNOUT_UNROLL
    for (int i = 0; i < 4 * kSegmentPages; ++i) {
      AddScores(scores[i / 4].tiles[i % 4], query0, query1,
                Page::Unpack(shared.keys[i / 4][Page::KeyUnit(i % 4, block)][Lane()]));
    }
  }
}

template <typename Page>
TURNOUT_DEVICE Eight LoadScales(const PrefillShared<Page>& shared, int page, int first) {
  return Page::kInt8 ? LoadEight(&shared.scales[page][first + 8 * QuadLane()]) : Eight{};
}

template <typename Page>
TURNOUT_KERNEL(kThreads, 1)
PrefillKernel(TURNOUT_PARAMS(AttentionParams) p) {
  using Shared = PrefillShared<Page>;
  auto& shared = *SharedMemory<Shared>();
  const int part = blockIdx.x % Shared::kOutputParts;
  const int kv_head = blockIdx.x / Shared::kOutputParts % p.heads.kv_heads;
  const PrefillItem item = p.prefill_items[blockIdx.x / Shared::kOutputParts / p.heads.kv_heads];
  const int last_query = item.rows * p.group() - 1;
  const auto position_of = [&](int query) {
    return item.first_position + min(query, last_query) / p.group();
  };
  const VisibleKeys block_keys = {WindowStart(position_of(item.first_query), p.window),
                                  position_of(item.first_query + kPrefillQueries - 1)};
  // The keys that all of the block's queries see.
  const VisibleKeys common_keys = {WindowStart(block_keys.last, p.window), position_of(item.first_query)};

  // Queries past the slice's end repeat its last.
  const auto head_of = [&](int query) {
    return kv_head * p.group() + min(item.first_query + query, last_query) % p.group();
  };
  if (Thread() < kPrefillQueries) {
    const int position = position_of(item.first_query + Thread());
    shared.queries[Thread()] = {
        (item.first_row + position - item.first_position) * p.heads.heads + head_of(Thread()),
        item.first_query + Thread() <= last_query,
        {WindowStart(position, p.window), position}};
  }
  RunningSoftmax softmax[2] = {{p.sinks, head_of(OwnQuery(0))}, {p.sinks, head_of(OwnQuery(1))}};
  float out[Shared::kOutputUnits][4] = {};

  const int own_index = Thread() / kPageThreads;
  const auto own_page = [&](int segment) {
    const int index = segment * kSegmentPages + own_index;
    return index * kPageTokens <= block_keys.last ? p.pages[item.table + index] : kNoPage;
  };
  const auto copy_keys = [&](int page) {
    const char* source = Page::Find(p, max(page, 0), kv_head);
    CopyFromPage<Page::kValuesOffset>(shared.keys[own_index], source, page != kNoPage);
    if (Page::kInt8) {
      CopyFromPage<sizeof(shared.scales[0])>(shared.scales[own_index], source + Page::kScalesOffset,
                                             page != kNoPage);
    }
  };

  int segment = block_keys.first / kSegmentTokens;
  int page = own_page(segment);
  WaitForPreviousKernel();
  StartNextKernel();
  copy_keys(page);
  TURNOUT_UNROLL_BY(1)
  for (; segment * kSegmentTokens <= block_keys.last; ++segment) {
    const int start = segment * kSegmentTokens;
    WaitForCopies();
    __syncthreads();
    constexpr int kValueBytes = sizeof(shared.values[0]);
    CopyFromPage<kValueBytes>(shared.values[own_index],
                              Page::Find(p, max(page, 0), kv_head) + Page::kValuesOffset + part * kValueBytes,
                              page != kNoPage);
    page = own_page(segment + 1);

    PageScores scores[kSegmentPages];
    ScoreSegment(shared, p.queries, scores);
    float highest[2] = {-INFINITY, -INFINITY};
    const auto scale_scores = [&]<bool kMasked>() {
      const VisibleKeys visible[2] = {shared.queries[OwnQuery(0)].keys, shared.queries[OwnQuery(1)].keys};
      TURNOUT_UNROLL
      for (int i = 0; i < kSegmentPages; ++i) {
        ScaleScores<Page, kMasked>(scores[i], p.scale, LoadScales(shared, i, 0), start + i * kPageTokens,
                                   visible, highest);
      }
    };
    if (start >= common_keys.first && start + kSegmentTokens - 1 <= common_keys.last) {
      scale_scores.template operator()<false>();
    } else {
      scale_scores.template operator()<true>();
    }
    highest[0] = LaneMax<4>(highest[0]);
    highest[1] = LaneMax<4>(highest[1]);
    PageMasses masses[kSegmentPages];
    TURNOUT_UNROLL
    for (int i = 0; i < kSegmentPages; ++i) {
      masses[i] = Exponentiate<Page>(scores[i], highest, LoadScales(shared, i, kPageTokens));
    }
    const Fold folds[2] = {softmax[0].Add(highest[0], SegmentSum(masses, 0)),
                           softmax[1].Add(highest[1], SegmentSum(masses, 1))};

    WaitForCopies();
    if constexpr (!Page::kInt8) {
      const int keys = block_keys.last + 1 - start - own_index * kPageTokens;
      if (keys > 0 && keys < kPageTokens) {  // Each thread clears what it copied itself.
        for (int unit = Warp() % 2; unit < Shared::kOutputUnits; unit += 2) {
          uint4& values = shared.values[own_index][unit][Lane()];
          values = KeepValues(values, QuadLane(), keys);
        }
      }
    }
    __syncthreads();
    if (start + kSegmentTokens <= block_keys.last) copy_keys(page);
    TURNOUT_UNROLL
    for (int first_unit = 0; first_unit < Shared::kOutputUnits; first_unit += 4) {
      float tiles[4][4] = {};
      TURNOUT_UNROLL
      for (int i = 0; i < 4 * kSegmentPages; ++i) {
        AddValues(tiles[i % 4], masses[i / 4],
                  Page::Unpack(shared.values[i / 4][first_unit + i % 4][Lane()]));
      }
      TURNOUT_UNROLL
      for (int i = 0; i < 16; ++i)
        folds[i % 4 / 2].Apply(out[first_unit + i / 4][i % 4], tiles[i / 4][i % 4]);
    }
  }

  TURNOUT_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Query query = shared.queries[OwnQuery(half)];
    if (!query.exists) continue;
    uint16_t* target = p.attended + query.index * p.heads.head_dim;
    TURNOUT_UNROLL
    for (int unit = 0; unit < Shared::kOutputUnits; ++unit) {
      const int dim = 8 * (part * Shared::kOutputUnits + unit) + 2 * QuadLane();
      if (dim < p.heads.head_dim) {
        As<uint32_t>(target + dim) = softmax[half].Finish(out[unit][2 * half], out[unit][2 * half + 1]);
      }
    }
  }
}

}  // namespace

void LaunchPrefillAttention(Stream& stream, const AttentionParams& params) {
  WithPageType(params, [&]<typename Page>(Page) {
    const int jobs = params.prefill_row_count * (params.heads.heads + 2 * params.heads.kv_heads);
    Launch(stream, StoreKernel<Page>,
           {.blocks_x = CeilDiv(jobs, kStoreThreads / kHeadLanes), .threads = kStoreThreads}, params);
    Launch(stream, PrefillKernel<Page>,
           {.blocks_x = params.prefill_count * params.heads.kv_heads * PrefillShared<Page>::kOutputParts,
            .threads = kThreads,
            .shared_bytes = sizeof(PrefillShared<Page>)},
           params);
  });
}

}  // namespace turnout::cuda
