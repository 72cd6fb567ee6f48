// Top-k routing, and the capacity-limited dispatch that sorts its picks by expert.
#pragma once

#include <cstdint>

#include "kernels/cuda/gemm.h"
#include "kernels/cuda/residual.h"
#include "kernels/operations.h"

namespace turnout::cuda {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxTopK = 32;
// That one block sorts. Up to this many, routing can dispatch without another launch.
inline constexpr int kPicksPerBlock = 2048;

// Gives each pick a slot, in order of expert and then of pick, and cuts each expert's slots into rounds.
struct DispatchParams {
  int rows = 0;
  int top_k = 0;
  int experts = 0;
  int round_slots = 0;
  int32_t* picks = nullptr;       // [rows][top_k] experts, -1 for none.
  int32_t* pick_slots = nullptr;  // [rows][top_k], -1 for none.
  int32_t* slot_rows = nullptr;
  Round* rounds = nullptr;  // Padded to MaxRounds().

  TURNOUT_HOST_DEVICE int pick_count() const { return rows * top_k; }
  // Every round has a slot, and only an expert's last one is short.
  TURNOUT_HOST_DEVICE int MaxRounds() const {
    const int picked = experts < pick_count() ? experts : pick_count();
    return rows <= round_slots ? picked : picked + (pick_count() - picked) / round_slots;
  }
};

struct RouteParams {
  ResidualRows stream;
  const int32_t* live_rows = nullptr;  // Rows from this count on pad the batch, and pick nothing.
  PackedMatrix router;
  const float* bias = nullptr;
  RouterScore score = RouterScore::kSoftmax;
  bool renormalize = false;
  float scale = 1;
  float* logits = nullptr;  // Scratch, [rows][experts].
  int* counters = nullptr;  // Zeros, one more than there are rows.
  float* pick_weights = nullptr;
  DispatchParams dispatch;
  bool dispatches = false;  // Needs at most kPicksPerBlock picks.
};

void LaunchRoute(Stream& stream, const RouteParams& params);
void LaunchDispatch(Stream& stream, const DispatchParams& params);

}  // namespace turnout::cuda
