#include "kernels/batch.h"
#include "kernels/cuda/residual.h"
#include "kernels/cuda/weight_blocks.h"

namespace turnout::cuda {
namespace {

constexpr int kMaxThreads = kMaxHidden / 8;

// A block has one row, and a thread eight of its values.
LaunchShape RowShape(const ResidualRows& rows) {
  return {.blocks_x = rows.rows, .threads = RoundUp(rows.hidden / 8, 32), .shared_bytes = 32 * sizeof(float)};
}

// Threads past the row's end repeat its start, and write nothing.
TURNOUT_DEVICE bool InRow(const ResidualRows& rows) { return 8 * Thread() < rows.hidden; }
TURNOUT_DEVICE int Column(const ResidualRows& rows) { return InRow(rows) ? 8 * Thread() : 0; }
TURNOUT_DEVICE int64_t Offset(const ResidualRows& rows) {
  return int64_t{blockIdx.x} * rows.hidden + Column(rows);
}

TURNOUT_DEVICE void StoreRow(const ResidualRows& rows, const Eight& values, const Eight& norm_weight) {
  const float squares = BlockSum(InRow(rows) ? AddSquares(0, values) : 0, SharedMemory<float>());
  if (!InRow(rows)) return;
  StoreEight(rows.residual + Offset(rows), values);
  StoreEight(rows.normed + Offset(rows),
             Normalize(values, InverseRms(squares, rows.hidden, rows.norm.epsilon), norm_weight));
}

template <typename Block>
TURNOUT_KERNEL(kMaxThreads, 1)
EmbedKernel(TURNOUT_PARAMS(EmbedParams) p) {
  const int col = Column(p.stream);
  const Eight norm_weight = LoadEight(p.stream.norm.weight + col);
  WaitForPreviousKernel();
  StartNextKernel();
  int token = p.tokens[blockIdx.x];
  if (token < 0) token = p.sampled[PendingSample(token)];
  const char* block = p.table.Tile(0, token / kTileRows) + col / kWeightGroup * BlockBytes(Block::kFormat);
  // The eight values are one pair from each lane of the row's quad.
  const int wanted = col % kWeightGroup / 8 * 2 + token % 2;
  Eight values;
  TURNOUT_UNROLL
  for (int lane = 0; lane < 4; ++lane) {
    uint32_t pairs[8];
    Block::Unpack(block, token % kTileRows / 2 * 4 + lane, pairs);
    uint32_t pair = 0;
    TURNOUT_UNROLL
    for (int i = 0; i < 8; ++i) pair = i == wanted ? pairs[i] : pair;
    values.at[2 * lane] = First(pair) * Block::kSumScale * p.scale;
    values.at[2 * lane + 1] = Second(pair) * Block::kSumScale * p.scale;
  }
  StoreRow(p.stream, values, norm_weight);
}

// Loads go out in runs, ahead of the sums that take them in order.
constexpr int kPickRun = 4;

struct PickRun {
  int slots[kPickRun];
  float weights[kPickRun];
};

TURNOUT_DEVICE PickRun LoadPicks(const CombineParams& p, int first) {
  PickRun run;
  TURNOUT_UNROLL
  for (int i = 0; i < kPickRun; ++i) {
    const bool exists = first + i < p.top_k;
    const int pick = blockIdx.x * p.top_k + first + i;
    run.slots[i] = !exists ? -1 : p.pick_slots == nullptr ? pick : __ldcg(p.pick_slots + pick);
    run.weights[i] = exists && p.pick_weights != nullptr ? __ldcg(p.pick_weights + pick) : 1;
  }
  return run;
}

TURNOUT_KERNEL(kMaxThreads, 1) CombineKernel(TURNOUT_PARAMS(CombineParams) p) {
  StartNextKernel();  // A projection, which can fetch its weights while the experts finish.
  const int col = Column(p.stream);
  PrefetchValues(p.stream.norm.weight, p.stream.hidden);
  PickRun run = LoadPicks(p, 0);
  WaitForPreviousKernel();
  Eight values = LoadEight(p.stream.residual + Offset(p.stream));
  const Eight norm_weight = LoadEight(p.stream.norm.weight + col);
  Eight sum = {};
  TURNOUT_UNROLL_BY(1)
  for (int first = 0; first < p.top_k; first += kPickRun) {
    uint4 outputs[kPickRun] = {};
    TURNOUT_UNROLL
    for (int i = 0; i < kPickRun; ++i) {
      if (run.slots[i] >= 0)
        outputs[i] = As<uint4>(p.outputs + int64_t{run.slots[i]} * p.stream.hidden + col);
    }
    const PickRun next = LoadPicks(p, first + kPickRun);
    TURNOUT_UNROLL
    for (int i = 0; i < kPickRun; ++i) {
      const Eight output = Widen(outputs[i]);
      TURNOUT_UNROLL
      for (int j = 0; j < 8; ++j) sum.at[j] = fmaf(run.weights[i], output.at[j], sum.at[j]);
    }
    run = next;
  }
  TURNOUT_UNROLL
  for (int j = 0; j < 8; ++j) values.at[j] = fmaf(sum.at[j], p.scale, values.at[j]);
  StoreRow(p.stream, values, norm_weight);
}

TURNOUT_KERNEL(kMaxThreads, 1) NormKernel(TURNOUT_PARAMS(ResidualRows) p) {
  StartNextKernel();
  const Eight norm_weight = LoadEight(p.norm.weight + Column(p));
  WaitForPreviousKernel();
  StoreRow(p, LoadEight(p.residual + Offset(p)), norm_weight);
}

}  // namespace

void LaunchEmbed(Stream& stream, const EmbedParams& params) {
  WithBlockType(params.table.format, [&]<typename Block>(Block) {
    Launch(stream, EmbedKernel<Block>, RowShape(params.stream), params);
  });
}

void LaunchCombine(Stream& stream, const CombineParams& params) {
  Launch(stream, CombineKernel, RowShape(params.stream), params);
}

void LaunchNorm(Stream& stream, const ResidualRows& params) {
  Launch(stream, NormKernel, RowShape(params), params);
}

}  // namespace turnout::cuda
