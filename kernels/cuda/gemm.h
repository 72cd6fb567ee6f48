// The one GEMM, dense or grouped by expert, for every weight format.
//
// Its recipe: weights are unpacked to bf16, activations are bf16, and tensor cores add up 16 products at a
// time in f32, from the first column to the last. No plan divides a sum, so every plan gives the same bits.
#pragma once

#include <cstdint>

#include "kernels/cuda/packed_matrix.h"
#include "kernels/cuda/runtime.h"
#include "kernels/operations.h"

namespace turnout::cuda {

// A work item: consecutive slots of the dispatch buffer that go to one expert.
struct alignas(16) Round {
  int expert = 0;
  int first_slot = 0;
  int slots = 0;  // 0 pads the list.
};

enum class Epilogue {
  kStoreBf16,  // output = sum + bias
  kStoreF32,   // output = (sum + bias) * scale
  kAddToF32,   // output += (sum + bias) * scale
  kGatedBf16,  // output = activation(gate + bias, up + bias)
};

struct GemmParams {
  PackedMatrix weights;
  const uint16_t* input = nullptr;     // [][weights.cols] bf16, fewer than 2^31 values.
  const int32_t* slot_rows = nullptr;  // The input row of each slot; null if that is the slot itself.
  // Null for a dense product over `slots` slots, which is cut into rounds of the plan's tile.
  const Round* rounds = nullptr;
  int round_count = 0;
  int slots = 0;
  // The previous kernel writes neither `rounds` nor `slot_rows`, so weights can be fetched while it still
  // runs.
  bool rounds_are_ready = true;

  Epilogue epilogue = Epilogue::kStoreBf16;
  const float* bias = nullptr;
  float scale = 1;
  Activation activation = Activation::kSwiGlu;
  float limit = 0;
  void* output = nullptr;  // [slot][output_stride]; an odd number of rows is written as one more.
  int output_stride = 0;
};

// How a product is spread over the GPU. A task is one round times `warps` row tiles.
struct GemmPlan {
  bool wgmma = false;
  int tile = 0;    // The most slots in a round.
  int warps = 0;   // That multiply; others load.
  int stages = 0;  // Of the pipeline in shared memory.
  int blocks = 0;
  int prefetch_bytes = 0;  // For each row tile, beyond the pipeline, while the previous kernel runs.
};

// Weight groups in one stage.
TURNOUT_HOST_DEVICE constexpr int StageGroups(bool wgmma, int tile) { return wgmma ? 2 : tile <= 16 ? 8 : 4; }

// Warps that load activations; one more loads weights.
TURNOUT_HOST_DEVICE constexpr int InputWarps(bool wgmma, int tile) { return wgmma || tile > 16 ? 3 : 1; }

TURNOUT_HOST_DEVICE constexpr int StageInputBytes(const GemmPlan& plan) {
  return StageGroups(plan.wgmma, plan.tile) * plan.tile * kWeightGroup * 2;
}

TURNOUT_HOST_DEVICE constexpr int StageWeightBytes(const GemmPlan& plan, WeightFormat format) {
  return StageGroups(plan.wgmma, plan.tile) * plan.warps * BlockBytes(format);
}

// With its two barriers.
constexpr int StageBytes(const GemmPlan& plan, WeightFormat format) {
  return StageInputBytes(plan) + StageWeightBytes(plan, format) + 16;
}

inline constexpr int kMaxMmaWarps = 8;
inline constexpr int kMaxMmaTile = 64;
inline constexpr int kMaxWgmmaTile = 256;

// As many as there are registers for.
TURNOUT_HOST_DEVICE constexpr int MaxWgmmaWarps(int tile) { return tile > 128 ? 8 : 12; }

void LaunchMmaGemm(Stream& stream, const GemmParams& params, const GemmPlan& plan);
// Hopper only. The tile is 32, 64, 128 or 256 and the warps a multiple of four.
void LaunchWgmmaGemm(Stream& stream, const GemmParams& params, const GemmPlan& plan);

}  // namespace turnout::cuda
