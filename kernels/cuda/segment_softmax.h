// The arithmetic of attention over one segment, and of folding segments, which decode and prefill must share.
#pragma once

#include "kernels/cuda/kv_page.h"

namespace turnout::cuda {

// A lane's part of 16 queries by one page of keys: [key tile][query Quad(), Quad() + 8][two keys].
struct PageScores {
  float tiles[4][4] = {};

  // Number i of the eight that the lane has for query `half`.
  TURNOUT_DEVICE float& At(int half, int i) { return tiles[i / 2][2 * half + i % 2]; }
};

// Adds 32 dimensions to a tile of scores. Each query is the lane's eight dimensions, as a key unit has them.
TURNOUT_DEVICE void AddScores(float* tile, uint4 query0, uint4 query1, uint4 keys) {
  const uint32_t a[8] = {query0.x, query1.x, query0.y, query1.y, query0.z, query1.z, query0.w, query1.w};
  Mma(tile, a, keys.x, keys.y);
  Mma(tile, a + 4, keys.z, keys.w);
}

// Positions, both ends included.
struct VisibleKeys {
  int first;
  int last;
};

// Turns dot products into base-2 logits, and raises `highest` to this lane's highest.
template <typename Page, bool kMasked>
TURNOUT_DEVICE void ScaleScores(PageScores& scores, float scale, const Eight& key_scales, int page_start,
                                const VisibleKeys (&visible)[2], float (&highest)[2]) {
  TURNOUT_UNROLL
  for (int i = 0; i < 8; ++i) {
    const float factor = Page::kInt8 ? scale * kLog2E * key_scales.at[i] : scale * kLog2E;
    const int key = page_start + KeyInPage(QuadLane(), i);
    TURNOUT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool seen = !kMasked || (key >= visible[half].first && key <= visible[half].last);
      scores.At(half, i) = seen ? scores.At(half, i) * factor : -INFINITY;
      highest[half] = fmaxf(highest[half], scores.At(half, i));
    }
  }
}

// What to subtract from logits whose highest is `highest`; if all are masked, their masses must come out as
// zero.
TURNOUT_DEVICE float Pivot(float highest) { return highest == -INFINITY ? 0 : highest; }

// A lane's part of a page's softmax numerators.
struct PageMasses {
  uint32_t fragments[8];  // Two A fragments, times the value scales.
  float sums[2];
};

template <typename Page>
TURNOUT_DEVICE PageMasses Exponentiate(PageScores& scores, const float (&highest)[2],
                                       const Eight& value_scales) {
  PageMasses masses = {};
  TURNOUT_UNROLL
  for (int half = 0; half < 2; ++half) {
    Eight weights;
    TURNOUT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float mass = Exp2(scores.At(half, i) - Pivot(highest[half]));
      masses.sums[half] += mass;
      weights.at[i] = !Page::kInt8 ? mass : mass == 0 ? 0 : mass * value_scales.at[i];
    }
    TURNOUT_UNROLL
    for (int j = 0; j < 4; ++j)
      masses.fragments[2 * j + half] = MakePair(weights.at[2 * j], weights.at[2 * j + 1]);
  }
  return masses;
}

TURNOUT_DEVICE float SegmentSum(const PageMasses (&masses)[kSegmentPages], int half) {
  return LaneSum<4>(masses[0].sums[half] + masses[1].sums[half] + masses[2].sums[half] +
                    masses[3].sums[half]);
}

// Adds one page to eight dimensions of a segment's output.
TURNOUT_DEVICE void AddValues(float* tile, const PageMasses& masses, uint4 values) {
  Mma(tile, masses.fragments, values.x, values.y);
  Mma(tile, masses.fragments + 4, values.z, values.w);
}

// The weights with which a segment joins those before it.
struct Fold {
  float old_weight;
  float new_weight;

  TURNOUT_DEVICE void Apply(float& total, float segment) const {
    total = fmaf(segment, new_weight, total * old_weight);
  }
};

// One query's softmax over the segments so far. A wholly masked segment leaves it, and the output, as they
// are.
class RunningSoftmax {
 public:
  TURNOUT_DEVICE RunningSoftmax(const float* sinks, int head)
      : highest_(sinks == nullptr ? -INFINITY : sinks[head] * kLog2E), sum_(sinks == nullptr ? 0 : 1) {}

  TURNOUT_DEVICE Fold Add(float segment_highest, float segment_sum) {
    const float highest = fmaxf(highest_, segment_highest);
    const Fold fold = {Exp2(highest_ - Pivot(highest)), Exp2(segment_highest - Pivot(highest))};
    highest_ = highest;
    fold.Apply(sum_, segment_sum);
    return fold;
  }

  TURNOUT_DEVICE uint32_t Finish(float first, float second) const {
    const float inverse = Reciprocal(sum_);
    return MakePair(first * inverse, second * inverse);
  }

 private:
  float highest_;
  float sum_;
};

}  // namespace turnout::cuda
