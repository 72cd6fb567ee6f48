// One kernel summarises each chunk of the vocabulary; a second, with a block for each sample, uses the
// summaries to read few chunks again. Wherever threads add in no fixed order, they add integers.
#include "kernels/cuda/collectives.h"
#include "kernels/cuda/sample.h"

namespace turnout::cuda {
namespace {

constexpr int kSummaryWarps = 8;
constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / 32;
constexpr int kMaxChunks = kMaxVocab / kChunkTokens;
constexpr int kBinBits = 11;
constexpr int kBins = 1 << kBinBits;
static_assert(kBins == 2 * kThreads && kMaxChunks == 2 * kThreads);
// What a whole mass becomes as an integer; rounding cannot take it past 32 bits.
constexpr float kWholeMass = 0x1p31F;

TURNOUT_DEVICE bool HasScores(const DeviceSample& s) { return s.adjustment_count > 0 || s.allowed >= 0; }
TURNOUT_DEVICE bool IsGreedy(const DeviceSample& s) { return s.temperature < kMinTemperature; }
TURNOUT_DEVICE float Sharpness(const DeviceSample& s) {
  return IsGreedy(s) ? 0 : kLog2E * Reciprocal(s.temperature);
}
TURNOUT_DEVICE int FirstToken(int chunk) { return chunk * kChunkTokens + 8 * Lane(); }

TURNOUT_DEVICE float Mass(float value, float highest, float sharpness) {
  return value == -INFINITY ? 0 : value == highest ? 1 : Exp2((value - highest) * sharpness);
}

// NaN, and whatever lies past the last token, reads as minus infinity.
TURNOUT_DEVICE Eight LoadChunk(const float* row, int chunk, int tokens) {
  Eight v = LoadEight(row + FirstToken(chunk));
  TURNOUT_UNROLL
  for (int i = 0; i < 8; ++i)
    v.at[i] = FirstToken(chunk) + i < tokens ? fmaxf(v.at[i], -INFINITY) : -INFINITY;
  return v;
}

TURNOUT_DEVICE float Total(const Eight& v) {
  float total = 0;
  TURNOUT_UNROLL
  for (const float x : v.at) total += x;
  return total;
}

// The chunk's highest value and its mass.
TURNOUT_DEVICE float2 Summarize(Eight v, float sharpness) {
  float highest = -INFINITY;
  TURNOUT_UNROLL
  for (const float x : v.at) highest = fmaxf(highest, x);
  highest = LaneMax(highest);
  TURNOUT_UNROLL
  for (float& x : v.at) x = Mass(x, highest, sharpness);
  return {highest, LaneSum(Total(v))};
}

TURNOUT_DEVICE void Adjust(const SampleParams& p, const DeviceSample& s, int chunk, Eight& v) {
  const int first = FirstToken(chunk);
  const auto* adjustments = reinterpret_cast<const LogitAdjustment*>(p.words + s.adjustments);
  int next = 0;
  for (int end = s.adjustment_count; next < end;) {
    const int middle = (next + end) / 2;
    if (adjustments[middle].token < first) {
      next = middle + 1;
    } else {
      end = middle;
    }
  }
  const uint32_t allowed = s.allowed < 0 || first >= p.tokens
                               ? 255
                               : static_cast<uint32_t>(p.words[s.allowed + first / 32]) >> first % 32;
  TURNOUT_UNROLL
  for (int i = 0; i < 8; ++i) {
    float& x = v.at[i];
    if (next < s.adjustment_count && adjustments[next].token == first + i) {
      const LogitAdjustment a = adjustments[next++];
      x = fmaxf((x > 0 ? x / a.repetition : x * a.repetition) + a.bias, -INFINITY);
    }
    if ((allowed >> i & 1) == 0) x = -INFINITY;
  }
}

TURNOUT_KERNEL(32 * kSummaryWarps, 1) SummaryKernel(TURNOUT_PARAMS(SampleParams) p) {
  const DeviceSample s = p.samples[blockIdx.y];
  const int chunk = blockIdx.x * kSummaryWarps + Warp();
  const int64_t row = int64_t{blockIdx.y} * p.stride;
  WaitForPreviousKernel();
  StartNextKernel();
  if (chunk * kChunkTokens >= p.tokens) return;
  Eight v = LoadChunk(p.logits + row, chunk, p.tokens);
  const float2 logits = Summarize(v, kLog2E);
  if (HasScores(s)) {
    Adjust(p, s, chunk, v);
    StoreEight(p.scores + row + FirstToken(chunk), v);
  }
  const float2 scores = Summarize(v, Sharpness(s));
  if (Lane() == 0) p.summaries[row / kChunkTokens + chunk] = {logits.x, logits.y, scores.x, scores.y};
}

struct ChooseShared {
  uint32_t chunk_keys[kMaxChunks];  // Of each chunk's highest score, or logit.
  float chunk_masses[kMaxChunks];
  uint32_t bins[kBins];
  float sums[5][32];  // Scratch for reductions, which are then free of further barriers.
  uint32_t scans[32];
  uint32_t found[2];
};

// The work of one block on one sample.
class Chooser {
 public:
  TURNOUT_DEVICE Chooser(const SampleParams& p, const DeviceSample& sample)
      : sample_(sample),
        shared_(*SharedMemory<ChooseShared>()),
        tokens_(p.tokens),
        chunks_(CeilDiv(p.tokens, kChunkTokens)),
        sharpness_(Sharpness(sample)),
        logits_(p.logits + int64_t{blockIdx.x} * p.stride),
        scores_(HasScores(sample) ? p.scores + int64_t{blockIdx.x} * p.stride : logits_) {
    TURNOUT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int chunk = 2 * Thread() + i;
      own_[i] = chunk < chunks_ ? p.summaries[blockIdx.x * (p.stride / kChunkTokens) + chunk]
                                : ChunkSummary{-INFINITY, 0, -INFINITY, 0};
    }
    highest_logit_ = BlockMax(fmaxf(own_[0].highest_logit, own_[1].highest_logit), shared_.sums[0]);
    highest_score_ = BlockMax(fmaxf(own_[0].highest_score, own_[1].highest_score), shared_.sums[1]);
    float logit_mass = 0;
    TURNOUT_UNROLL
    for (int i = 0; i < 2; ++i) {
      logit_mass = fmaf(own_[i].logit_mass, Mass(own_[i].highest_logit, highest_logit_, kLog2E), logit_mass);
      shared_.chunk_keys[2 * Thread() + i] = SortKey(own_[i].highest_score);
      shared_.chunk_masses[2 * Thread() + i] = own_[i].score_mass * ScoreMass(own_[i].highest_score);
    }
    log_total_ = logf(BlockSum(logit_mass, shared_.sums[2]));
  }

  // The first warp has the result.
  TURNOUT_DEVICE int Choose() {
    if (sample_.forced_token >= 0) return sample_.forced_token;
    if (highest_score_ == -INFINITY) return 0;
    if (IsGreedy(sample_)) return Warp() == 0 ? TakeHighest(scores_, {}).token : 0;
    uint32_t floor = SortKey(-INFINITY);
    if (sample_.top_k > 0 && sample_.top_k < tokens_) floor = TopKFloor(floor);
    if (sample_.top_p < 1) floor = TopPFloor(floor);
    if (floor != SortKey(-INFINITY) || sample_.min_p > 0) WeighKeptTokens(floor);
    return Draw(floor);
  }

  TURNOUT_DEVICE TokenLogprob WithLogprob(int token) const {
    return {token, logits_[token] - highest_logit_ - log_total_};
  }

  TURNOUT_DEVICE void ListTop(TokenLogprob* top) {
    __syncthreads();
    shared_.chunk_keys[2 * Thread()] = SortKey(own_[0].highest_logit);
    shared_.chunk_keys[2 * Thread() + 1] = SortKey(own_[1].highest_logit);
    __syncthreads();
    if (Warp() != 0) return;
    Ranked last;
    for (int i = 0; i < min(sample_.top_logprobs, tokens_); ++i) {
      last = TakeHighest(logits_, last);
      if (Lane() == 0) top[i] = WithLogprob(last.token);
    }
  }

 private:
  struct Ranked {
    uint32_t key = 0xffffffff;
    int token = -1;
  };

  TURNOUT_DEVICE float ScoreMass(float score) const { return Mass(score, highest_score_, sharpness_); }

  TURNOUT_DEVICE static Ranked WarpBest(Ranked own) {
    const uint32_t key = __reduce_max_sync(kAllLanes, own.key);
    const uint32_t token = own.key == key ? own.token : kAllLanes;
    return {key, static_cast<int>(__reduce_min_sync(kAllLanes, token))};
  }

  // One warp finds the token that ranks next after `last`, and lowers its chunk's key to what is left there.
  TURNOUT_DEVICE Ranked TakeHighest(const float* row, Ranked last) {
    Ranked own = {0, 0};
    for (int chunk = Lane(); chunk < chunks_; chunk += 32) {
      if (shared_.chunk_keys[chunk] > own.key) own = {shared_.chunk_keys[chunk], chunk};
    }
    const int chunk = WarpBest(own).token;
    const Eight v = LoadChunk(row, chunk, tokens_);
    const auto next_after = [&](Ranked previous) {
      Ranked best = {0, 0};
      TURNOUT_UNROLL
      for (int i = 0; i < 8; ++i) {
        const Ranked next = {SortKey(v.at[i]), FirstToken(chunk) + i};
        const bool later =
            next.key < previous.key || (next.key == previous.key && next.token > previous.token);
        if (later && next.token < tokens_ && next.key > best.key) best = next;
      }
      return WarpBest(best);
    };
    const Ranked taken = next_after(last);
    const uint32_t left = next_after(taken).key;
    __syncwarp();
    if (Lane() == 0) shared_.chunk_keys[chunk] = left;
    __syncwarp();
    return taken;
  }

  // Calls `visit(chunk, scores)` in some warp for each chunk that reaches `floor`.
  template <typename Visit>
  TURNOUT_DEVICE void ForChunksReaching(uint32_t floor, Visit visit) const {
    for (int first = Warp(); first < chunks_; first += 32 * kWarps) {
      const int own = first + Lane() * kWarps;
      uint32_t lanes = __ballot_sync(kAllLanes, own < chunks_ && shared_.chunk_keys[own] >= floor);
      for (; lanes != 0; lanes &= lanes - 1) {
        const int chunk = first + (__ffs(lanes) - 1) * kWarps;
        visit(chunk, LoadChunk(scores_, chunk, tokens_));
      }
    }
  }

  // The highest key, from `low` up, at or above which the weights reach `goal(their total)`; `low` if none
  // does. `for_each(low, add)` must call `add(key, weight)` for at least the keys from `low` up.
  template <typename ForEach, typename Goal>
  TURNOUT_DEVICE uint32_t SelectKey(uint32_t low, ForEach for_each, Goal goal) {
    uint32_t high = SortKey(highest_score_);
    uint32_t wanted = 0;
    while (low < high) {
      const int shift = max(0, 32 - __clz(high - low) - kBinBits);
      shared_.bins[2 * Thread()] = shared_.bins[2 * Thread() + 1] = 0;
      __syncthreads();
      for_each(low, [&](uint32_t key, uint32_t weight) {
        if (key >= low && key <= high && weight > 0)
          atomicAdd(shared_.bins + ((high - key) >> shift), weight);
      });
      __syncthreads();
      const uint32_t first = shared_.bins[2 * Thread()];
      const uint32_t both = first + shared_.bins[2 * Thread() + 1];
      const Prefix<uint32_t> prefix = BlockScan(both, shared_.scans);
      if (wanted == 0) wanted = max(1U, goal(prefix.total));
      if (wanted > prefix.total) break;
      if (prefix.before < wanted && wanted <= prefix.before + both) {
        const bool second = wanted > prefix.before + first;
        shared_.found[0] = 2 * Thread() + (second ? 1 : 0);
        shared_.found[1] = wanted - prefix.before - (second ? first : 0);
      }
      __syncthreads();
      wanted = shared_.found[1];
      high -= shared_.found[0] << shift;
      low = high - min(high - low, (1U << shift) - 1);
    }
    return low;
  }

  template <typename Weight, typename Goal>
  TURNOUT_DEVICE uint32_t SelectScore(uint32_t floor, Weight weight, Goal goal) {
    const auto for_each = [&](uint32_t low, auto add) {
      ForChunksReaching(low, [&](int, const Eight& v) {
        TURNOUT_UNROLL
        for (const float score : v.at) add(SortKey(score), weight(score));
      });
    };
    return SelectKey(floor, for_each, goal);
  }

  TURNOUT_DEVICE uint32_t TopKFloor(uint32_t floor) {
    const auto goal = [&](uint32_t) { return static_cast<uint32_t>(sample_.top_k); };
    // The k-th highest of the chunks' highest is no higher than the k-th highest of all, and rules out most
    // chunks.
    const auto for_each_chunk = [&](uint32_t, auto add) {
      for (int chunk = Thread(); chunk < chunks_; chunk += kThreads) add(shared_.chunk_keys[chunk], 1);
    };
    if (sample_.top_k <= chunks_) floor = SelectKey(floor, for_each_chunk, goal);
    return SelectScore(floor, [](float score) { return score == -INFINITY ? 0U : 1U; }, goal);
  }

  TURNOUT_DEVICE float ToInteger(float* scratch) const {
    return kWholeMass /
           BlockSum(shared_.chunk_masses[2 * Thread()] + shared_.chunk_masses[2 * Thread() + 1], scratch);
  }

  TURNOUT_DEVICE uint32_t TopPFloor(uint32_t floor) {
    const float unit = ToInteger(shared_.sums[3]);
    return SelectScore(
        floor, [&](float score) { return __float2uint_rn(ScoreMass(score) * unit); },
        [&](uint32_t total) { return static_cast<uint32_t>(ceil(double{sample_.top_p} * total)); });
  }

  TURNOUT_DEVICE Eight KeptMasses(Eight v, uint32_t floor) const {
    TURNOUT_UNROLL
    for (float& x : v.at) {
      const float mass = ScoreMass(x);
      x = SortKey(x) >= floor && mass >= sample_.min_p ? mass : 0;
    }
    return v;
  }

  TURNOUT_DEVICE void WeighKeptTokens(uint32_t floor) {
    shared_.chunk_masses[2 * Thread()] = shared_.chunk_masses[2 * Thread() + 1] = 0;
    __syncthreads();
    // Half of min-p, so that rounding cannot rule out a chunk with a kept token.
    const float least = highest_score_ + log2f(sample_.min_p / 2) / sharpness_;
    ForChunksReaching(max(floor, SortKey(least)), [&](int chunk, const Eight& v) {
      const float mass = LaneSum(Total(KeptMasses(v, floor)));
      if (Lane() == 0) shared_.chunk_masses[chunk] = mass;
    });
    __syncthreads();
  }

  TURNOUT_DEVICE int Draw(uint32_t floor) {
    const float unit = ToInteger(shared_.sums[4]);
    const uint32_t first = __float2uint_rn(shared_.chunk_masses[2 * Thread()] * unit);
    const uint32_t both = first + __float2uint_rn(shared_.chunk_masses[2 * Thread() + 1] * unit);
    const Prefix<uint32_t> prefix = BlockScan(both, shared_.scans);
    const auto point = static_cast<uint32_t>(double{sample_.noise} * prefix.total);
    if (prefix.before <= point && point < prefix.before + both) {
      const bool second = point >= prefix.before + first;
      shared_.found[0] = 2 * Thread() + (second ? 1 : 0);
      shared_.found[1] = point - prefix.before - (second ? first : 0);
    }
    __syncthreads();
    if (Warp() != 0) return 0;

    const int chunk = shared_.found[0];
    const Eight masses = KeptMasses(LoadChunk(scores_, chunk, tokens_), floor);
    const float own = Total(masses);
    float rest = static_cast<float>(shared_.found[1]) / unit - (LaneScan(own) - own);
    uint32_t past = kAllLanes;  // The first token that takes the running mass past the point.
    uint32_t last_kept = 0;     // In case rounding leaves none.
    TURNOUT_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (masses.at[i] == 0) continue;
      last_kept = FirstToken(chunk) + i;
      rest -= masses.at[i];
      if (rest < 0) past = min(past, last_kept);
    }
    return min(__reduce_min_sync(kAllLanes, past), __reduce_max_sync(kAllLanes, last_kept));
  }

  const DeviceSample& sample_;
  ChooseShared& shared_;
  const int tokens_;
  const int chunks_;
  const float sharpness_;
  const float* logits_;
  const float* scores_;
  ChunkSummary own_[2];  // This thread's two chunks.
  float highest_logit_;
  float highest_score_;
  float log_total_;
};

TURNOUT_KERNEL(kThreads, 1) ChooseKernel(TURNOUT_PARAMS(SampleParams) p) {
  const DeviceSample sample = p.samples[blockIdx.x];
  WaitForPreviousKernel();
  Chooser chooser(p, sample);
  const int token = chooser.Choose();
  if (Thread() == 0) {
    p.sampled[blockIdx.x] = token;
    p.results[blockIdx.x].chosen = chooser.WithLogprob(token);
  }
  if (sample.top_logprobs > 0) chooser.ListTop(p.results[blockIdx.x].top);
}

}  // namespace

void LaunchSample(Stream& stream, const SampleParams& params) {
  Launch(stream, SummaryKernel,
         {.blocks_x = CeilDiv(params.tokens, kChunkTokens * kSummaryWarps),
          .blocks_y = params.count,
          .threads = 32 * kSummaryWarps},
         params);
  Launch(stream, ChooseKernel,
         {.blocks_x = params.count, .threads = kThreads, .shared_bytes = sizeof(ChooseShared)}, params);
}

}  // namespace turnout::cuda
