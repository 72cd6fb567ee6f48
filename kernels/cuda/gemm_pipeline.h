// What the two GEMM kernels share: the order of tasks, the warps that fill the pipeline, and the epilogues.
#pragma once

#include "kernels/cuda/gemm.h"
#include "kernels/cuda/weight_blocks.h"

namespace turnout::cuda {

struct GemmLaunch {
  GemmParams params;
  GemmPlan plan;
};

inline void LaunchGemmKernel(Stream& stream, Kernel<GemmLaunch> kernel, GemmParams params,
                             const GemmPlan& plan) {
  if (params.rounds == nullptr) params.round_count = CeilDiv(params.slots, plan.tile);
  Launch(stream, kernel,
         {.blocks_x = plan.blocks,
          .threads = 32 * (plan.warps + 1 + InputWarps(plan.wgmma, plan.tile)),
          .shared_bytes = plan.stages * StageBytes(plan, params.weights.format)},
         GemmLaunch{params, plan});
}

struct GemmTask {
  Round round;
  int first_tile;
};

TURNOUT_DEVICE GemmTask FindTask(const GemmLaunch& g, int index, int row_blocks) {
  // Tasks that run at once cover a patch of rounds by rows, so both operands are found in the L2 cache.
  constexpr int kPatchRounds = 8;
  const int first_round = index / (kPatchRounds * row_blocks) * kPatchRounds;
  const int rounds = min(kPatchRounds, g.params.round_count - first_round);
  if (rounds <= 0) return {};
  const int in_patch = index - first_round * row_blocks;
  const int round = Opaque(first_round + in_patch % rounds);
  const int first_tile = Opaque(in_patch / rounds * g.plan.warps);
  if (!g.params.rounds_are_ready) WaitForPreviousKernel();  // Only now, since the divisions are slow.
  if (g.params.rounds == nullptr) {
    return {{0, round * g.plan.tile, min(g.plan.tile, g.params.slots - round * g.plan.tile)}, first_tile};
  }
  const int4 words = __ldcg(reinterpret_cast<const int4*>(g.params.rounds + round));
  return {{words.x, words.y, words.z}, first_tile};
}

// Every warp of a block walks the same tasks.
template <typename Function>
TURNOUT_DEVICE void ForEachTask(const GemmLaunch& g, Function function) {
  const int row_blocks = CeilDiv(g.params.weights.row_tiles(), g.plan.warps);
  TURNOUT_UNROLL_BY(1)
  for (int index = blockIdx.x; index < g.params.round_count * row_blocks; index += gridDim.x) {
    const GemmTask task = FindTask(g, index, row_blocks);
    if (task.round.slots > 0) function(task);
  }
}

// A warp's place in the ring of stages. A stage's input is [pair of groups][slot][128 bytes], with the
// 16-byte chunks of slot s exchanged by s % 8, and its weights are [row tile][group] blocks.
template <typename Block, int kGroups>
class Pipeline {
 public:
  static constexpr int kBlockBytes = BlockBytes(Block::kFormat);
  static constexpr int kTileBytes = kGroups * kBlockBytes;

  TURNOUT_DEVICE explicit Pipeline(const GemmPlan& plan) : plan_(plan) {}

  TURNOUT_DEVICE void Initialize(int input_warps) const {
    if (Thread() < plan_.stages) {
      InitBarrier(Barriers(Thread()), kRunArrivals + 32 * input_warps);
      InitBarrier(Barriers(Thread()) + 1, plan_.warps);
    }
    __syncthreads();
  }

  TURNOUT_DEVICE char* input() const { return SharedMemory<char>() + stage_ * InputBytes(); }
  TURNOUT_DEVICE char* weights() const {
    return SharedMemory<char>() + plan_.stages * InputBytes() + stage_ * WeightBytes();
  }
  TURNOUT_DEVICE Barrier* filled() const { return Barriers(stage_); }
  TURNOUT_DEVICE int stage() const { return stage_; }

  TURNOUT_DEVICE void WaitUntilFilled() const { WaitForPhase(filled(), parity_); }
  TURNOUT_DEVICE void WaitUntilFree() const { WaitForPhase(filled() + 1, parity_ ^ 1); }

  TURNOUT_DEVICE void Release(int stage) const {
    __syncwarp();
    if (Lane() == 0) Arrive(Barriers(stage) + 1);
  }

  TURNOUT_DEVICE void Advance() {
    if (++stage_ == plan_.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  TURNOUT_DEVICE int InputBytes() const { return plan_.tile * kGroups * kWeightGroup * 2; }
  TURNOUT_DEVICE int WeightBytes() const { return plan_.warps * kTileBytes; }
  TURNOUT_DEVICE Barrier* Barriers(int stage) const {
    return SharedMemory<Barrier>() + plan_.stages * (InputBytes() + WeightBytes()) / 8 + 2 * stage;
  }

  const GemmPlan& plan_;
  int stage_ = 0;
  int parity_ = 0;
};

template <typename Block, int kGroups>
TURNOUT_DEVICE void LoadWeights(const GemmLaunch& g, Pipeline<Block, kGroups>& pipeline) {
  constexpr int kStageBytes = Pipeline<Block, kGroups>::kTileBytes;
  const PackedMatrix& weights = g.params.weights;
  const int tile_bytes = weights.tile_bytes();
  int prefetch_at = g.plan.prefetch_bytes > 0 ? g.plan.stages * kStageBytes : -1;
  ForEachTask(g, [&](const GemmTask& task) {
    const char* source = weights.Tile(task.round.expert, task.first_tile);
    const int tiles = min(g.plan.warps, weights.row_tiles() - task.first_tile);
    TURNOUT_UNROLL_BY(1)
    for (int offset = 0; offset < tile_bytes; offset += kStageBytes, pipeline.Advance()) {
      if (offset == prefetch_at && Lane() < tiles) {
        PrefetchRun(source + Lane() * tile_bytes + offset, min(g.plan.prefetch_bytes, tile_bytes - offset));
      }
      pipeline.WaitUntilFree();
      CopyRuns(pipeline.weights(), kStageBytes, source + offset, tile_bytes, tiles,
               min(kStageBytes, tile_bytes - offset), pipeline.filled());
    }
    prefetch_at = -1;
  });
}

// Eight lanes copy 128 bytes of a slot's row. A warp takes eight slots in two passes, so that a lane has only
// two swizzled offsets and each copy costs few instructions.
template <int kMaxTile, int kWarps, typename Block, int kGroups>
TURNOUT_DEVICE void LoadInputs(const GemmLaunch& g, Pipeline<Block, kGroups>& pipeline, int warp) {
  constexpr int kPasses = 2 * CeilDiv(kMaxTile, 8 * kWarps);
  const auto pass_slots = [](int pass) { return pass / 2 * 8 * kWarps + pass % 2 * 4; };
  const GemmParams& p = g.params;
  const int first = 8 * warp + Lane() / 8;
  const int chunk = Lane() % 8;
  const int swizzled = first * 128 + (chunk ^ first % 8) * 16;
  ForEachTask(g, [&](const GemmTask& task) {
    uint32_t row_offsets[kPasses];
    TURNOUT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int slot = task.round.first_slot + min(first + pass_slots(pass), task.round.slots - 1);
      row_offsets[pass] = Opaque((p.slot_rows == nullptr ? slot : p.slot_rows[slot]) * p.weights.cols);
    }
    WaitForPreviousKernel();
    StartNextKernel();
    TURNOUT_UNROLL_BY(1)
    for (int first_col = 0; first_col < p.weights.cols;
         first_col += kGroups * kWeightGroup, pipeline.Advance()) {
      const int slots = Opaque(task.round.slots - first);
      pipeline.WaitUntilFree();
      TURNOUT_UNROLL
      for (int pair = 0; pair < kGroups / 2; ++pair) {
        const int col = first_col + 64 * pair + 8 * chunk;
        const bool valid = col < p.weights.cols;
        const uint16_t* source = Opaque(p.input + (valid ? col : 0));
        char* target = pipeline.input() + pair * g.plan.tile * 128;
        TURNOUT_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass_slots(pass) < slots) {
            CopyAsync(target + (swizzled ^ pass % 2 * 64) + pass_slots(pass) * 128,
                      source + row_offsets[pass], valid);
          }
        }
      }
      ArriveAfterCopies(pipeline.filled());
    }
  });
  WaitForPreviousKernel();  // For a block with no task, whose exit would start the next kernel.
  WaitForCopies();
}

// Gives each warp its role. Those that multiply call `multiply(task, pipeline)`.
template <typename Block, bool kWgmma, int kMaxTile, typename Multiply>
TURNOUT_DEVICE void RunGemm(const GemmLaunch& g, Multiply multiply) {
  constexpr int kInputWarps = InputWarps(kWgmma, kMaxTile);
  Pipeline<Block, StageGroups(kWgmma, kMaxTile)> pipeline(g.plan);
  pipeline.Initialize(kInputWarps);
  const int warp =
      __shfl_sync(kAllLanes, Warp(), 0);  // Tells the compiler that a warp does not diverge here.
  if (warp < g.plan.warps) {
    if constexpr (kMaxTile == 256) ClaimRegisters<200>();
    // These write only after a stage of input, which comes after the previous kernel's end.
    ForEachTask(g, [&](const GemmTask& task) { multiply(task, pipeline); });
  } else {
    if constexpr (kMaxTile == 256) YieldRegisters<104>();
    if (warp == g.plan.warps) {
      LoadWeights(g, pipeline);
    } else {
      LoadInputs<kMaxTile, kInputWarps>(g, pipeline, warp - g.plan.warps - 1);
    }
  }
}

// The first of this thread's two rows.
TURNOUT_DEVICE int OutputRow(const GemmTask& task) {
  return (task.first_tile + Warp()) * kTileRows + 2 * Quad();
}

TURNOUT_DEVICE float2 LoadBias(const GemmParams& p, const GemmTask& task) {
  const int row = OutputRow(task);
  if (p.bias == nullptr || row >= p.weights.rows) return {0, 0};
  const float* bias = p.bias + task.round.expert * p.weights.rows;
  if (p.epilogue == Epilogue::kGatedBf16) return {bias[row / 2], bias[(p.weights.rows + row) / 2]};
  return {bias[row], bias[row + 1]};
}

TURNOUT_DEVICE float Activate(const GemmParams& p, float gate, float up) {
  if (p.activation == Activation::kSwiGlu) return gate * Sigmoid(gate) * up;
  gate = fminf(gate, p.limit);
  return gate * Sigmoid(1.702F * gate) * (fminf(fmaxf(up, -p.limit), p.limit) + 1);
}

template <typename Block, int kCount>
TURNOUT_DEVICE void WriteSums(const GemmParams& p, const GemmTask& task, float2 bias,
                              const float (&sums)[kCount]) {
  constexpr int kSlots = kCount / 2;  // That this thread holds.
  const int row = OutputRow(task);
  if (row >= p.weights.rows) return;
  const int64_t first = int64_t{task.round.first_slot + 2 * QuadLane()} * p.output_stride;
  const int slots = task.round.slots - 2 * QuadLane();
  const auto slot = [](int i) { return i / 2 * 8 + i % 2; };
  const auto value = [&](int i) -> float2 {
    return {fmaf(sums[i / 2 * 4 + i % 2], Block::kSumScale, bias.x),
            fmaf(sums[i / 2 * 4 + i % 2 + 2], Block::kSumScale, bias.y)};
  };

  if (p.epilogue == Epilogue::kGatedBf16) {
    uint16_t* output = static_cast<uint16_t*>(p.output) + first + row / 2;
    TURNOUT_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      const uint32_t pair = MakePair(Activate(p, value(i).x, value(i).y), 0);
      if (slot(i) < slots) output[slot(i) * p.output_stride] = pair;
    }
  } else if (p.epilogue == Epilogue::kStoreBf16) {
    uint16_t* output = static_cast<uint16_t*>(p.output) + first + row;
    TURNOUT_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if (slot(i) < slots)
        As<uint32_t>(output + slot(i) * p.output_stride) = MakePair(value(i).x, value(i).y);
    }
  } else {
    float* output = static_cast<float*>(p.output) + first + row;
    // Several loads go out before the first store, or each would wait for the store before it.
    constexpr int kRun = kSlots < 4 ? kSlots : 4;
    TURNOUT_UNROLL
    for (int run = 0; run < kSlots; run += kRun) {
      float2 old[kRun] = {};
      TURNOUT_UNROLL
      for (int i = run; i < run + kRun; ++i) {
        if (p.epilogue == Epilogue::kAddToF32 && slot(i) < slots) {
          old[i - run] = __ldcg(reinterpret_cast<const float2*>(output + slot(i) * p.output_stride));
        }
      }
      TURNOUT_UNROLL
      for (int i = run; i < run + kRun; ++i) {
        if (slot(i) < slots) {
          As<float2>(output + slot(i) * p.output_stride) = {fmaf(value(i).x, p.scale, old[i - run].x),
                                                            fmaf(value(i).y, p.scale, old[i - run].y)};
        }
      }
    }
  }
}

}  // namespace turnout::cuda
