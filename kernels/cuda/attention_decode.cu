// Attention for sequences with one row. In each segment a warp scores one page, then sums a quarter of the
// dimensions, so each stored number is read once, straight into registers.
#include "kernels/cuda/segment_softmax.h"

namespace turnout::cuda {
namespace {

constexpr int kThreads = 32 * kSegmentPages;

template <int kDim>
struct DecodeShared {
  alignas(16) uint16_t queries[kDecodeHeads][kDim + 32];  // Padded against bank conflicts.
  uint4 fragments[kSegmentPages][2][32];
  float2 sums[kSegmentPages][32];
  float2 highest[kSegmentPages][8];
};

// A warp's share of one segment.
template <typename Page>
class SegmentRegisters {
 public:
  using Stored = typename Page::Stored;
  static constexpr int kValueUnits = Page::kUnits / kSegmentPages;

  Stored keys[Page::kUnits];
  Stored values[kSegmentPages][kValueUnits];
  Eight key_scales = {};
  Eight value_scales = {};

  TURNOUT_DEVICE void LoadKeys(const char* page) {
    TURNOUT_UNROLL
    for (int unit = 0; unit < Page::kUnits; ++unit) keys[unit] = Load(page, unit * Page::kUnitBytes);
    if constexpr (Page::kInt8) key_scales = LoadScales(page, 0);
  }

  TURNOUT_DEVICE void LoadValueScales(const char* page) {
    if constexpr (Page::kInt8) value_scales = LoadScales(page, kPageTokens);
  }

  TURNOUT_DEVICE void LoadValues(int index, const char* page) {
    TURNOUT_UNROLL
    for (int unit = 0; unit < kValueUnits; ++unit) {
      values[index][unit] =
          Load(page, Page::kValuesOffset + (Warp() * kValueUnits + unit) * Page::kUnitBytes);
    }
  }

 private:
  TURNOUT_DEVICE static Stored Load(const char* page, int offset) {
    return page == nullptr ? Stored{} : __ldcg(reinterpret_cast<const Stored*>(page + offset) + Lane());
  }

  TURNOUT_DEVICE static Eight LoadScales(const char* page, int first) {
    if (page == nullptr) return {};
    const auto* scales =
        reinterpret_cast<const float4*>(page + Page::kScalesOffset) + first / 4 + 2 * QuadLane();
    const float4 a = __ldcg(scales);
    const float4 b = __ldcg(scales + 1);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
};

TURNOUT_DEVICE int PageOfWarp(int4 pages) {
  return Warp() == 0 ? pages.x : Warp() == 1 ? pages.y : Warp() == 2 ? pages.z : pages.w;
}

// The heads that a block attends for.
struct HeadTile {
  int kv_head;
  int first;
  int count;
};

TURNOUT_DEVICE HeadTile FindHeads(const AttentionParams& p) {
  const int tiles = CeilDiv(p.group(), kDecodeHeads);
  const int kv_head = blockIdx.x / tiles;
  const int skipped = blockIdx.x % tiles * kDecodeHeads;
  return {kv_head, kv_head * p.group() + skipped, min(kDecodeHeads, p.group() - skipped)};
}

template <int kDim>
TURNOUT_DEVICE float* Partial(const AttentionParams& p, const DecodeItem& item, int segment, int head) {
  const int partial = item.first_partial + segment - WindowStart(item.position, p.window) / kSegmentTokens;
  return p.partials + (int64_t{partial} * p.heads.heads + head) * PartialFloats(kDim);
}

// A thread folds eight dimensions of a head.
template <int kDim>
TURNOUT_DEVICE void FoldPartials(const AttentionParams& p, const DecodeItem& item, const HeadTile& heads) {
  constexpr int kRun = 8;  // Segments whose loads go out together.
  const int chunks = p.heads.head_dim / 8;
  const int last_segment = item.position / kSegmentTokens;
  for (int i = Thread(); i < heads.count * chunks; i += kThreads) {
    const int head = heads.first + i / chunks;
    RunningSoftmax softmax(p.sinks, head);
    float out[8] = {};
    TURNOUT_UNROLL_BY(1)
    for (int first = WindowStart(item.position, p.window) / kSegmentTokens; first <= last_segment;
         first += kRun) {
      float2 stats[kRun];
      float4 parts[kRun][2];
      TURNOUT_UNROLL
      for (int s = 0; s < kRun; ++s) {
        const float* partial = Partial<kDim>(p, item, min(first + s, last_segment), head);
        stats[s] = __ldcg(reinterpret_cast<const float2*>(partial + kDim));
        parts[s][0] = __ldcg(reinterpret_cast<const float4*>(partial) + i % chunks * 2);
        parts[s][1] = __ldcg(reinterpret_cast<const float4*>(partial) + i % chunks * 2 + 1);
      }
      TURNOUT_UNROLL
      for (int s = 0; s < kRun; ++s) {
        if (first + s > last_segment) break;
        const Fold fold = softmax.Add(stats[s].x, stats[s].y);
        const auto [a, b] = parts[s];
        const float part[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
        TURNOUT_UNROLL
        for (int j = 0; j < 8; ++j) fold.Apply(out[j], part[j]);
      }
    }
    As<uint4>(p.attended + (int64_t{item.row} * p.heads.heads + head) * p.heads.head_dim + i % chunks * 8) = {
        softmax.Finish(out[0], out[1]), softmax.Finish(out[2], out[3]), softmax.Finish(out[4], out[5]),
        softmax.Finish(out[6], out[7])};
  }
}

// Leaves the block's queries in shared memory, and the row's key and value in `page` unless that is kNoPage.
template <typename Page>
TURNOUT_DEVICE void PrepareRow(const AttentionParams& p, const DecodeItem& item, const HeadTile& heads,
                               int page, DecodeShared<Page::kDim>& shared) {
  const int jobs = heads.count + (page == kNoPage ? 0 : 2);
  TURNOUT_UNROLL_BY(1)
  for (int job = Thread() / kHeadLanes; job - Lane() / kHeadLanes < jobs; job += kThreads / kHeadLanes) {
    const int head = job < heads.count
                         ? heads.first + job
                         : p.heads.heads + heads.kv_head + (job > heads.count ? p.heads.kv_heads : 0);
    PrepareAndStore<Page>(p, {item.row, item.position, page}, head, job < jobs,
                          shared.queries[job % kDecodeHeads]);
  }
  __syncthreads();
}

// Gives every warp the masses of all four pages.
template <typename Page>
TURNOUT_DEVICE void ShareMasses(PageScores& scores, const Eight& value_scales, float (&highest)[2],
                                PageMasses (&masses)[kSegmentPages], DecodeShared<Page::kDim>& shared) {
  const float2 page_highest = {LaneMax<4>(highest[0]), LaneMax<4>(highest[1])};
  if (QuadLane() == 0) shared.highest[Warp()][Quad()] = page_highest;
  __syncthreads();
  TURNOUT_UNROLL
  for (const auto& page : shared.highest) {
    highest[0] = fmaxf(highest[0], page[Quad()].x);
    highest[1] = fmaxf(highest[1], page[Quad()].y);
  }
  const auto [own, sums] = Exponentiate<Page>(scores, highest, value_scales);
  shared.fragments[Warp()][0][Lane()] = {own[0], own[1], own[2], own[3]};
  shared.fragments[Warp()][1][Lane()] = {own[4], own[5], own[6], own[7]};
  shared.sums[Warp()][Lane()] = {sums[0], sums[1]};
  __syncthreads();
  TURNOUT_UNROLL
  for (int page = 0; page < kSegmentPages; ++page) {
    const uint4 a = shared.fragments[page][0][Lane()];
    const uint4 b = shared.fragments[page][1][Lane()];
    const float2 sum = shared.sums[page][Lane()];
    masses[page] = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, {sum.x, sum.y}};
  }
}

// Registers hold a whole segment, so that its loads overlap the work on the segment before it. The largest
// heads leave no room for that.
template <typename Page>
constexpr bool kLoadsAhead = Page::kDim <= 128;

template <typename Page>
TURNOUT_KERNEL(kThreads, 2)
DecodeKernel(TURNOUT_PARAMS(AttentionParams) p) {
  using Registers = SegmentRegisters<Page>;
  constexpr int kDim = Page::kDim;
  StartNextKernel();  // The output projection, which can fetch its weights meanwhile.
  const DecodeItem item = p.decode_items[blockIdx.y];
  if (item.end_segment == 0) return;  // The first item is never padding, so some block does wait.
  auto& shared = *SharedMemory<DecodeShared<kDim>>();
  const HeadTile heads = FindHeads(p);
  const auto segment_pages = [&](int segment) -> int4 {
    if (segment >= item.end_segment) return {kNoPage, kNoPage, kNoPage, kNoPage};
    return As<int4>(p.pages + item.table + segment * kSegmentPages);
  };
  const auto find = [&](int page) { return page == kNoPage ? nullptr : Page::Find(p, page, heads.kv_head); };
  Registers r;
  // Loads what the warp needs of `pages`, or only of the one at index `only`.
  const auto load_keys = [&](int4 pages, int only) {
    if (only < 0 || only == Warp()) r.LoadKeys(find(PageOfWarp(pages)));
  };
  const auto load_values = [&](int4 pages, int only) {
    const int each[] = {pages.x, pages.y, pages.z, pages.w};
    if (only < 0 || only == Warp()) r.LoadValueScales(find(PageOfWarp(pages)));
    TURNOUT_UNROLL
    for (int index = 0; index < kSegmentPages; ++index) {
      if (only < 0 || only == index) r.LoadValues(index, find(each[index]));
    }
  };

  // Earlier steps wrote all but the row's own key and value, so the rest need not wait for the projection.
  const int last_segment = item.position / kSegmentTokens;
  const int last_index = item.position % kSegmentTokens / kPageTokens;
  const int own_page =
      item.end_segment > last_segment ? p.pages[item.table + item.position / kPageTokens] : kNoPage;
  const int4 first_pages = segment_pages(item.first_segment);
  if constexpr (kLoadsAhead<Page>) {
    load_keys(first_pages, -1);
    load_values(first_pages, -1);
  }
  if (p.rope != nullptr) PrefetchValues(p.rope + int64_t{item.position} * p.rotary_dim, p.rotary_dim);
  PrefetchValues(p.q_norm.weight, p.heads.head_dim);
  PrefetchValues(p.k_norm.weight, p.heads.head_dim);
  // Tile rows past the last head repeat it.
  const int tile_rows[2] = {min(Quad(), heads.count - 1), min(Quad() + 8, heads.count - 1)};
  RunningSoftmax softmax[2] = {{p.sinks, heads.first + tile_rows[0]}, {p.sinks, heads.first + tile_rows[1]}};
  WaitForPreviousKernel();
  PrepareRow<Page>(p, item, heads, own_page, shared);
  if (kLoadsAhead<Page> && item.first_segment == last_segment) {
    load_keys(first_pages, last_index);
    load_values(first_pages, last_index);
  }

  const VisibleKeys window = {WindowStart(item.position, p.window), item.position};
  const int first_dim = 8 * Warp() * Registers::kValueUnits + 2 * QuadLane();
  float out[Registers::kValueUnits][4] = {};
  TURNOUT_UNROLL_BY(1)
  for (int segment = item.first_segment; segment < item.end_segment; ++segment) {
    const int4 pages = segment_pages(kLoadsAhead<Page> ? segment + 1 : segment);
    if constexpr (!kLoadsAhead<Page>) load_keys(pages, -1);
    PageScores scores;
    TURNOUT_UNROLL
    for (int block = 0; block < kDim / 32; ++block) {
      const uint4 query0 = As<uint4>(&shared.queries[tile_rows[0]][32 * block + 8 * QuadLane()]);
      const uint4 query1 = As<uint4>(&shared.queries[tile_rows[1]][32 * block + 8 * QuadLane()]);
      TURNOUT_UNROLL
      for (int tile = 0; tile < 4; ++tile) {
        AddScores(scores.tiles[tile], query0, query1, Page::Unpack(r.keys[Page::KeyUnit(tile, block)]));
      }
    }
    float highest[2] = {-INFINITY, -INFINITY};
    ScaleScores<Page, true>(scores, p.scale, r.key_scales, segment * kSegmentTokens + Warp() * kPageTokens,
                            {window, window}, highest);
    if constexpr (kLoadsAhead<Page>) {
      load_keys(pages, -1);
    } else {
      load_values(pages, -1);
    }
    PageMasses masses[kSegmentPages];
    ShareMasses<Page>(scores, r.value_scales, highest, masses, shared);

    float part[Registers::kValueUnits][4] = {};
    TURNOUT_UNROLL
    for (int index = 0; index < kSegmentPages; ++index) {
      if constexpr (!Page::kInt8) {
        if (segment == last_segment && index == last_index) {
          TURNOUT_UNROLL
          for (uint4& values : r.values[index])
            values = KeepValues(values, QuadLane(), item.position % kPageTokens + 1);
        }
      }
      TURNOUT_UNROLL
      for (int unit = 0; unit < Registers::kValueUnits; ++unit) {
        AddValues(part[unit], masses[index], Page::Unpack(r.values[index][unit]));
      }
    }
    if constexpr (kLoadsAhead<Page>) load_values(pages, -1);

    TURNOUT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = SegmentSum(masses, half);
      if (item.row_items == 1) {
        const Fold fold = softmax[half].Add(highest[half], sum);
        TURNOUT_UNROLL
        for (int i = 0; i < 2 * Registers::kValueUnits; ++i) {
          fold.Apply(out[i / 2][2 * half + i % 2], part[i / 2][2 * half + i % 2]);
        }
      } else if (Quad() + 8 * half < heads.count) {
        float* partial = Partial<kDim>(p, item, segment, heads.first + tile_rows[half]);
        if (first_dim == 0) As<float2>(partial + kDim) = {highest[half], sum};
        TURNOUT_UNROLL
        for (int unit = 0; unit < Registers::kValueUnits; ++unit) {
          As<float2>(partial + first_dim + 8 * unit) = {part[unit][2 * half], part[unit][2 * half + 1]};
        }
      }
    }
  }

  if (item.row_items > 1) {
    if (ArrivesLast(p.counters + item.row * p.heads.heads + heads.first, item.row_items)) {
      FoldPartials<kDim>(p, item, heads);
    }
    return;
  }
  TURNOUT_UNROLL
  for (int half = 0; half < 2; ++half) {
    uint16_t* target =
        p.attended + (int64_t{item.row} * p.heads.heads + heads.first + tile_rows[half]) * p.heads.head_dim;
    TURNOUT_UNROLL
    for (int unit = 0; unit < Registers::kValueUnits; ++unit) {
      if (Quad() + 8 * half < heads.count && first_dim + 8 * unit < p.heads.head_dim) {
        As<uint32_t>(target + first_dim + 8 * unit) =
            softmax[half].Finish(out[unit][2 * half], out[unit][2 * half + 1]);
      }
    }
  }
}

}  // namespace

void LaunchDecodeAttention(Stream& stream, const AttentionParams& params) {
  WithPageType(params, [&]<typename Page>(Page) {
    Launch(stream, DecodeKernel<Page>,
           {.blocks_x = params.heads.kv_heads * CeilDiv(params.group(), kDecodeHeads),
            .blocks_y = params.decode_count,
            .threads = kThreads,
            .shared_bytes = sizeof(DecodeShared<Page::kDim>)},
           params);
  });
}

}  // namespace turnout::cuda
