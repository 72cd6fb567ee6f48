#include "kernels/cuda/route.h"
#include "kernels/cuda/weight_blocks.h"

namespace turnout::cuda {
namespace {

// Warp w sums the router's groups w, w + kWarps and so on, at every batch size.
constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;
static_assert(kThreads >= kMaxExperts);

constexpr int DispatchSharedBytes(int experts) { return ((kWarps + 2) * experts + 64) * sizeof(int); }

// A stable counting sort. Every block counts all the picks, and places its own kPicksPerBlock of them.
TURNOUT_DEVICE void Dispatch(const DispatchParams& p, int block) {
  constexpr int kPasses = kPicksPerBlock / kThreads;
  int* scratch = SharedMemory<int>();
  int* earlier =
      scratch + 64;  // Picks of each expert in earlier blocks, then in later ones, then in each warp.
  int* later = earlier + p.experts;
  int* by_warp = later + p.experts;
  int* own = by_warp + Warp() * p.experts;
  const int begin = block * kPicksPerBlock;
  const int first = begin + Warp() * 32 * kPasses + Lane();
  int picks[kPasses];
  TURNOUT_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    picks[pass] = first + 32 * pass < p.pick_count() ? __ldcg(p.picks + first + 32 * pass) : -1;
  }
  for (int i = Thread(); i < (kWarps + 2) * p.experts; i += kThreads) earlier[i] = 0;
  __syncthreads();

  for (const int expert : picks) {
    if (expert >= 0) atomicAdd(own + expert, 1);
  }
  for (int other = 0; other < p.pick_count(); other += kPicksPerBlock) {
    if (other == begin) continue;
    const int i = other + 4 * Thread();
    const int4 four = i < p.pick_count() ? __ldcg(reinterpret_cast<const int4*>(p.picks + i)) : int4{};
    const int experts[] = {four.x, four.y, four.z, four.w};
    TURNOUT_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (i + j < p.pick_count() && experts[j] >= 0)
        atomicAdd((other < begin ? earlier : later) + experts[j], 1);
    }
  }
  __syncthreads();

  const int expert = Thread();
  int counts[kWarps] = {};
  int total = 0;
  if (expert < p.experts) {
    total = earlier[expert] + later[expert];
    TURNOUT_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) total += counts[warp] = by_warp[warp * p.experts + expert];
  }
  const int round_count = CeilDiv(total, p.round_slots);
  const Prefix<int> slots = BlockScan(total, scratch);
  const Prefix<int> rounds = BlockScan(round_count, scratch + 32);
  if (expert < p.experts) {
    int slot = slots.before + earlier[expert];
    TURNOUT_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      by_warp[warp * p.experts + expert] = slot;
      slot += counts[warp];
    }
  }
  if (block == 0) {
    for (int round = 0; round < round_count; ++round) {
      const int done = round * p.round_slots;
      p.rounds[rounds.before + round] = {expert, slots.before + done, min(p.round_slots, total - done)};
    }
    for (int round = rounds.total + Thread(); round < p.MaxRounds(); round += kThreads) p.rounds[round] = {};
  }
  __syncthreads();

  TURNOUT_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int pick = first + 32 * pass;
    if (pick - Lane() >= p.pick_count()) break;
    const uint32_t peers = __match_any_sync(kAllLanes, picks[pass]);
    const int rank = __popc(peers & ((1U << Lane()) - 1));
    const int slot = picks[pass] >= 0 ? own[picks[pass]] + rank : -1;
    __syncwarp();
    if (slot >= 0 && rank == 0) own[picks[pass]] += __popc(peers);
    __syncwarp();
    if (slot >= 0) p.slot_rows[slot] = pick / p.top_k;
    if (pick < p.pick_count()) p.pick_slots[pick] = slot;
  }
}

TURNOUT_KERNEL(kThreads, 1) DispatchKernel(TURNOUT_PARAMS(DispatchParams) p) {
  WaitForPreviousKernel();
  StartNextKernel();
  Dispatch(p, blockIdx.x);
}

// A warp picks one row's experts. Lane j ends with pick j.
template <int kPerLane>
TURNOUT_DEVICE void PickExperts(const RouteParams& p, int row, bool live) {
  const DispatchParams& d = p.dispatch;
  uint32_t keys[kPerLane];
  TURNOUT_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = 32 * i + Lane();
    keys[i] = expert < d.experts ? SortKey(__ldcg(p.logits + row * d.experts + expert)) : 0;
  }
  int picked = 0;
  uint32_t picked_key = 0;
  TURNOUT_UNROLL_BY(1)
  for (int j = 0; j < d.top_k; ++j) {
    uint32_t key = keys[0];
    uint32_t expert = Lane();
    TURNOUT_UNROLL
    for (int i = 1; i < kPerLane; ++i) {
      expert = keys[i] > key ? 32 * i + Lane() : expert;
      key = max(key, keys[i]);
    }
    const uint32_t best = __reduce_max_sync(kAllLanes, key);
    const int winner = __reduce_min_sync(kAllLanes, key == best ? expert : kAllLanes);
    TURNOUT_UNROLL
    for (int i = 0; i < kPerLane; ++i) keys[i] = winner == 32 * i + Lane() ? 0 : keys[i];
    if (Lane() == j) {
      picked = winner;
      picked_key = best;
    }
  }

  const bool has_pick = Lane() < d.top_k;
  const float logit = FromSortKey(picked_key);
  const float highest = __shfl_sync(kAllLanes, logit, 0);
  const bool softmax = p.score == RouterScore::kSoftmax;
  const float score = !has_pick ? 0 : softmax ? Exp2((logit - highest) * kLog2E) : Sigmoid(logit);
  float denominator = score;
  if (softmax && !p.renormalize) {
    TURNOUT_UNROLL
    for (const uint32_t key : keys) denominator += key == 0 ? 0 : Exp2((FromSortKey(key) - highest) * kLog2E);
  }
  denominator = softmax || p.renormalize ? LaneSum(denominator) : 1;
  if (!has_pick) return;
  d.picks[row * d.top_k + Lane()] = live ? picked : -1;
  p.pick_weights[row * d.top_k + Lane()] = live ? score * Reciprocal(denominator) * p.scale : 0;
  if (p.dispatches && d.rows == 1) {  // One row's picks all differ, so they need no sorting.
    d.rounds[Lane()] = {picked, Lane(), 1};
    d.pick_slots[Lane()] = Lane();
    d.slot_rows[Lane()] = 0;
  }
}

// Each warp's share of the sums of a block's rows and experts.
template <int kExperts, int kRows>
struct RouterShared {
  float sums[kWarps][kRows][kExperts + 4];  // Padded against bank conflicts.
  float squares[kWarps][kRows];
};

// Multiplies the router by residual * norm weight; the norm's factor is the same across a row, so it can
// wait.
template <int kExperts, int kRows>
TURNOUT_DEVICE void MultiplyRouter(const RouteParams& p, int first_row,
                                   RouterShared<kExperts, kRows>& shared) {
  constexpr int kTiles = kExperts / kTileRows;
  const ResidualRows& s = p.stream;
  float sums[kTiles][kRows / 8][4] = {};
  float squares[kRows / 8] = {};
  TURNOUT_UNROLL_BY(kTiles == 1 ? 3 : 1)
  for (int group = Warp(); group < p.router.groups(); group += kWarps) {
    uint32_t b[kRows / 8][4];
    TURNOUT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int col = group * kWeightGroup + BlockColumn(Lane(), 2 * i);
      const float2 weight = col < s.hidden ? As<float2>(s.norm.weight + col) : float2{};
      TURNOUT_UNROLL
      for (int n = 0; n < kRows / 8; ++n) {
        const int row = first_row + 8 * n + Quad();
        const float2 x = col < s.hidden && row < s.rows
                             ? As<float2>(s.residual + int64_t{row} * s.hidden + col)
                             : float2{};
        squares[n] = fmaf(x.y, x.y, fmaf(x.x, x.x, squares[n]));
        b[n][i] = MakePair(x.x * weight.x, x.y * weight.y);
      }
    }
    TURNOUT_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row_tile = min(static_cast<int>(blockIdx.x) * kTiles + tile, p.router.row_tiles() - 1);
      uint32_t a[8];
      Bf16Block::Unpack(p.router.Tile(0, row_tile) + group * BlockBytes(WeightFormat::kBf16), Lane(), a);
      TURNOUT_UNROLL
      for (int n = 0; n < kRows / 8; ++n) {
        Mma(sums[tile][n], a, b[n][0], b[n][1]);
        Mma(sums[tile][n], a + 4, b[n][2], b[n][3]);
      }
    }
  }
  TURNOUT_UNROLL
  for (int n = 0; n < kRows / 8; ++n) {
    const float quad_squares = LaneSum<4>(squares[n]);
    if (QuadLane() == 0) shared.squares[Warp()][8 * n + Quad()] = quad_squares;
    TURNOUT_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      TURNOUT_UNROLL
      for (int i = 0; i < 2; ++i) {
        As<float2>(&shared.sums[Warp()][8 * n + 2 * QuadLane() + i][kTileRows * tile + 2 * Quad()]) = {
            sums[tile][n][i], sums[tile][n][i + 2]};
      }
    }
  }
}

// Block (x, y) computes the logits of kExperts experts for kRows rows, and normalises its share of those
// rows. The last block of each y picks the experts, and the last of all dispatches.
// The small form's launch bound leaves registers for the GEMMs that overlap it.
template <int kExperts, int kRows>
TURNOUT_KERNEL(kThreads + (kRows == 8 ? 128 : 0), 1)
RouteKernel(TURNOUT_PARAMS(RouteParams) p) {
  auto& shared = *SharedMemory<RouterShared<kExperts, kRows>>();
  const ResidualRows& s = p.stream;
  const int experts = p.dispatch.experts;
  const int first_row = blockIdx.y * kRows;
  const int first_expert = blockIdx.x * kExperts;
  if (blockIdx.y == 0) {
    const int tiles = min(kExperts / kTileRows, p.router.row_tiles() - first_expert / kTileRows);
    PrefetchValues(reinterpret_cast<const float*>(p.router.Tile(0, first_expert / kTileRows)),
                   tiles * p.router.tile_bytes() / 4);
    PrefetchValues(s.norm.weight, s.hidden);
    PrefetchValues(p.bias, experts);
  }
  const int live_rows = *p.live_rows;
  WaitForPreviousKernel();
  StartNextKernel();
  MultiplyRouter(p, first_row, shared);
  __syncthreads();

  const int rows = min(kRows, s.rows - first_row);
  const auto inverse_rms = [&](int row) {
    float squares = 0;
    TURNOUT_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) squares += shared.squares[warp][row];
    return InverseRms(squares, s.hidden, s.norm.epsilon);
  };
  for (int i = Thread(); i < rows * kExperts; i += kThreads) {
    const int expert = first_expert + i % kExperts;
    if (expert >= experts) continue;
    const float bias = p.bias == nullptr ? 0 : p.bias[expert];
    float sum = 0;
    TURNOUT_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) sum += shared.sums[warp][i / kExperts][i % kExperts];
    p.logits[(first_row + i / kExperts) * experts + expert] = fmaf(sum, inverse_rms(i / kExperts), bias);
  }
  // Warps are counted from the last, since the first have the logits.
  const int warps_per_row = kWarps / rows;
  const int row = (kWarps - 1 - Warp()) / warps_per_row;
  if (row < rows) {
    const float factor = inverse_rms(row);
    const int64_t offset = int64_t{first_row + row} * s.hidden;
    const int share = (kWarps - 1 - Warp()) % warps_per_row * gridDim.x + blockIdx.x;
    TURNOUT_UNROLL_BY(4)
    for (int col = 256 * share + 8 * Lane(); col < s.hidden; col += 256 * warps_per_row * gridDim.x) {
      StoreEight(s.normed + offset + col,
                 Normalize(LoadEight(s.residual + offset + col), factor, LoadEight(s.norm.weight + col)));
    }
  }

  if (!ArrivesLast(p.counters + 1 + blockIdx.y, gridDim.x)) return;
  static_assert(kRows <= kWarps);
  if (Warp() < rows) {
    const bool live = first_row + Warp() < live_rows;
    if (experts <= 128) {
      PickExperts<4>(p, first_row + Warp(), live);
    } else {
      PickExperts<kMaxExperts / 32>(p, first_row + Warp(), live);
    }
  }
  if (p.dispatches && s.rows > 1 && ArrivesLast(p.counters, gridDim.y)) Dispatch(p.dispatch, 0);
}

template <int kExperts, int kRows>
void LaunchRouteKernel(Stream& stream, const RouteParams& p) {
  Launch(stream, RouteKernel<kExperts, kRows>,
         {.blocks_x = CeilDiv(p.dispatch.experts, kExperts),
          .blocks_y = CeilDiv(p.stream.rows, kRows),
          .threads = kThreads,
          .shared_bytes =
              std::max<int>(sizeof(RouterShared<kExperts, kRows>), DispatchSharedBytes(p.dispatch.experts))},
         p);
}

}  // namespace

void LaunchRoute(Stream& stream, const RouteParams& params) {
  // Small blocks finish sooner while there are multiprocessors for all of them; large ones read less.
  if (CeilDiv(params.stream.rows, 8) * params.router.row_tiles() <= 2 * stream.properties().multiprocessors) {
    LaunchRouteKernel<16, 8>(stream, params);
  } else if (params.dispatch.experts <= 32) {
    LaunchRouteKernel<32, 16>(stream, params);
  } else {
    LaunchRouteKernel<64, 16>(stream, params);
  }
}

void LaunchDispatch(Stream& stream, const DispatchParams& params) {
  Launch(stream, DispatchKernel,
         {.blocks_x = CeilDiv(params.pick_count(), kPicksPerBlock),
          .threads = kThreads,
          .shared_bytes = DispatchSharedBytes(params.experts)},
         params);
}

}  // namespace turnout::cuda
