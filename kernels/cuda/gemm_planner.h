// Chooses how a product is spread over the GPU. A choice changes its speed, never its result.
#pragma once

#include "kernels/cuda/gemm.h"

namespace turnout::cuda {

class GemmPlanner {
 public:
  GemmPlanner(const DeviceProperties& device, bool wgmma)
      : multiprocessors_(device.multiprocessors), shared_bytes_(device.shared_bytes), wgmma_(wgmma) {}

  // The slots in a round: an expert's capacity, rounded up to a tile that a kernel has.
  int RoundSlots(float capacity_factor, int rows, int top_k, int experts) const;

  GemmPlan PlanDense(const PackedMatrix& weights, int slots) const;
  GemmPlan PlanGrouped(const PackedMatrix& weights, int round_slots, int rounds) const;

 private:
  GemmPlan PlanMma(const PackedMatrix& weights, int tile, int rounds) const;
  GemmPlan PlanWgmma(const PackedMatrix& weights, int tile, int rounds) const;
  int TileFor(int slots) const;

  int multiprocessors_;
  int shared_bytes_;
  bool wgmma_;
};

void LaunchGemm(Stream& stream, const GemmParams& params, const GemmPlan& plan);

}  // namespace turnout::cuda
