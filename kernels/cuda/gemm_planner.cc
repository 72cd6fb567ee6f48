#include "kernels/cuda/gemm_planner.h"

#include <algorithm>
#include <bit>

namespace turnout::cuda {
namespace {

constexpr int kMaxStages = 16;
constexpr int kMaxPrefetchBytes = 32 << 20;  // Fits the L2 cache of an H100.

int Tasks(const PackedMatrix& weights, int warps, int rounds) {
  return CeilDiv(weights.row_tiles(), warps) * rounds;
}

}  // namespace

int GemmPlanner::TileFor(int slots) const {
  if (slots <= 8) return slots;
  if (wgmma_ && slots >= 2 * kMaxWgmmaTile) return kMaxWgmmaTile;  // Unpacks each weight half as often.
  return std::min<int>(std::bit_ceil(static_cast<unsigned>(slots)), wgmma_ ? 128 : kMaxMmaTile);
}

int GemmPlanner::RoundSlots(float capacity_factor, int rows, int top_k, int experts) const {
  return TileFor(std::min(rows, ExpertCapacity(capacity_factor, rows * top_k, experts, 8)));
}

GemmPlan GemmPlanner::PlanDense(const PackedMatrix& weights, int slots) const {
  int tile = TileFor(slots);
  while (tile > 32 && Tasks(weights, 4, CeilDiv(slots, tile)) < multiprocessors_ * 3 / 4) tile /= 2;
  GemmPlan plan = PlanGrouped(weights, tile, CeilDiv(slots, tile));
  // With few rows the kernels before this one leave memory idle.
  if (slots <= 16 && weights.bytes() <= kMaxPrefetchBytes) plan.prefetch_bytes = weights.tile_bytes();
  return plan;
}

GemmPlan GemmPlanner::PlanGrouped(const PackedMatrix& weights, int round_slots, int rounds) const {
  return wgmma_ && round_slots >= 32 ? PlanWgmma(weights, round_slots, rounds)
                                     : PlanMma(weights, round_slots, rounds);
}

GemmPlan GemmPlanner::PlanMma(const PackedMatrix& weights, int tile, int rounds) const {
  GemmPlan plan = {.tile = tile};
  plan.warps = std::clamp(CeilDiv(weights.row_tiles() * rounds, multiprocessors_), 1, kMaxMmaWarps);
  while (plan.warps > 1 && 3 * StageBytes(plan, weights.format) > shared_bytes_ / 2) --plan.warps;
  const int tasks = Tasks(weights, plan.warps, rounds);
  plan.blocks = std::min(tasks, 2 * multiprocessors_);
  const int task_stages = CeilDiv(weights.groups(), StageGroups(false, tile));
  plan.stages = std::clamp((shared_bytes_ / 2 - 1024) / StageBytes(plan, weights.format), 2,
                           std::clamp(task_stages * CeilDiv(tasks, plan.blocks), 2, kMaxStages));
  return plan;
}

GemmPlan GemmPlanner::PlanWgmma(const PackedMatrix& weights, int tile, int rounds) const {
  GemmPlan plan = {.wgmma = true, .tile = tile, .warps = MaxWgmmaWarps(tile)};
  const auto cost = [&](int warps) {
    return CeilDiv(Tasks(weights, warps, rounds), multiprocessors_) * (warps + 2);
  };
  for (int warps = plan.warps - 4; warps > 0; warps -= 4) {
    if (cost(warps) < cost(plan.warps)) plan.warps = warps;
  }
  plan.blocks = std::min(Tasks(weights, plan.warps, rounds), multiprocessors_);
  plan.stages = std::min(shared_bytes_ / StageBytes(plan, weights.format), kMaxStages);
  return plan;
}

void LaunchGemm(Stream& stream, const GemmParams& params, const GemmPlan& plan) {
  (plan.wgmma ? LaunchWgmmaGemm : LaunchMmaGemm)(stream, params, plan);
}

}  // namespace turnout::cuda
