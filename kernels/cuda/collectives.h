// Small helpers that many kernels share: reductions in a fixed order, scans, and vector loads and stores.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/ptx.h"
#include "kernels/numerics.h"

namespace turnout::cuda {

inline constexpr uint32_t kAllLanes = 0xffffffff;
inline constexpr float kLog2E = 1.4426950408889634F;

TURNOUT_DEVICE int Thread() { return static_cast<int>(threadIdx.x); }
TURNOUT_DEVICE int Lane() { return Thread() % 32; }
TURNOUT_DEVICE int Warp() { return Thread() / 32; }

// In a tensor-core fragment a lane holds rows Quad() and Quad() + 8, and column pairs from 2 * QuadLane().
TURNOUT_DEVICE int Quad() { return Lane() / 4; }
TURNOUT_DEVICE int QuadLane() { return Lane() % 4; }

// Over each aligned run of kWidth lanes; all of them get the same bits.
template <int kWidth = 32>
TURNOUT_DEVICE float LaneSum(float value) {
  TURNOUT_UNROLL
  for (int step = 1; step < kWidth; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int kWidth = 32>
TURNOUT_DEVICE float LaneMax(float value) {
  TURNOUT_UNROLL
  for (int step = 1; step < kWidth; step *= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// The sum over this lane and those below it.
template <typename T>
TURNOUT_DEVICE T LaneScan(T value) {
  TURNOUT_UNROLL
  for (int step = 1; step < 32; step *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, step);
    if (Lane() >= step) value += below;
  }
  return value;
}

// Gives lane w the value of warp w's last lane, and `rest` beyond the last warp. `scratch` has 32 entries,
// and the block must synchronise before it is used again.
template <typename T>
TURNOUT_DEVICE T AcrossWarps(T value, T rest, T* scratch) {
  if (Lane() == 31) scratch[Warp()] = value;
  __syncthreads();
  return Lane() < static_cast<int>(blockDim.x) / 32 ? scratch[Lane()] : rest;
}

TURNOUT_DEVICE float BlockSum(float value, float* scratch) {
  return LaneSum(AcrossWarps(LaneSum(value), 0.0F, scratch));
}

TURNOUT_DEVICE float BlockMax(float value, float* scratch) {
  return LaneMax(AcrossWarps(LaneMax(value), -INFINITY, scratch));
}

template <typename T>
struct Prefix {
  T before;  // Over the threads below this one.
  T total;
};

template <typename T>
TURNOUT_DEVICE Prefix<T> BlockScan(T value, T* scratch) {
  const T in_warp = LaneScan(value);
  const T warps = LaneScan(AcrossWarps(in_warp, T{0}, scratch));
  const T earlier_warps = __shfl_sync(kAllLanes, warps, (Warp() + 31) % 32);
  return {in_warp - value + (Warp() == 0 ? 0 : earlier_warps), __shfl_sync(kAllLanes, warps, 31)};
}

// True in the one block that is last of `blocks` to call this; it then sees what the others wrote, if it
// reads past the L1 cache. The counter starts and ends at zero. No block waits for another.
TURNOUT_DEVICE bool ArrivesLast(int* counter, int blocks) {
  __syncthreads();
  if (blocks == 1) return true;
  return __syncthreads_or(Thread() == 0 && CountUpTo(counter, blocks - 1) == blocks - 1) != 0;
}

// Integers that sort as the numbers do. NaN sorts as minus infinity, the two zeros as one, and no key is 0.
TURNOUT_DEVICE uint32_t SortKey(float value) {
  const auto bits = BitCast<uint32_t>(fmaxf(value, -INFINITY) + 0.0F);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
}

TURNOUT_DEVICE float FromSortKey(uint32_t key) {
  return BitCast<float>((key >> 31) != 0 ? key & 0x7fffffff : ~key);
}

TURNOUT_DEVICE float First(uint32_t pair) { return BitCast<float>(pair << 16); }
TURNOUT_DEVICE float Second(uint32_t pair) { return BitCast<float>(pair & 0xffff0000); }

template <typename T>
TURNOUT_DEVICE const T& As(const void* pointer) {
  return *static_cast<const T*>(pointer);
}

template <typename T>
TURNOUT_DEVICE T& As(void* pointer) {
  return *static_cast<T*>(pointer);
}

// Eight consecutive values, the unit in which threads move rows.
struct Eight {
  float at[8];
};

TURNOUT_DEVICE Eight Widen(uint4 pairs) {
  return {{First(pairs.x), Second(pairs.x), First(pairs.y), Second(pairs.y), First(pairs.z), Second(pairs.z),
           First(pairs.w), Second(pairs.w)}};
}

TURNOUT_DEVICE uint4 Narrow(const Eight& v) {
  return {MakePair(v.at[0], v.at[1]), MakePair(v.at[2], v.at[3]), MakePair(v.at[4], v.at[5]),
          MakePair(v.at[6], v.at[7])};
}

TURNOUT_DEVICE Eight LoadEight(const uint16_t* bf16) { return Widen(As<uint4>(bf16)); }

TURNOUT_DEVICE Eight LoadEight(const float* values) {
  const float4 a = As<float4>(values);
  const float4 b = As<float4>(values + 4);
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

TURNOUT_DEVICE void StoreEight(uint16_t* bf16, const Eight& v) { As<uint4>(bf16) = Narrow(v); }

TURNOUT_DEVICE void StoreEight(float* values, const Eight& v) {
  As<float4>(values) = {v.at[0], v.at[1], v.at[2], v.at[3]};
  As<float4>(values + 4) = {v.at[4], v.at[5], v.at[6], v.at[7]};
}

TURNOUT_DEVICE float AddSquares(float sum, const Eight& v) {
  TURNOUT_UNROLL
  for (const float x : v.at) sum = fmaf(x, x, sum);
  return sum;
}

TURNOUT_DEVICE float InverseRms(float sum_of_squares, int count, float epsilon) {
  return rsqrtf(fmaf(sum_of_squares, Reciprocal(static_cast<float>(count)), epsilon));
}

TURNOUT_DEVICE Eight Normalize(Eight v, float inverse_rms, const Eight& weight) {
  TURNOUT_UNROLL
  for (int i = 0; i < 8; ++i) v.at[i] = v.at[i] * inverse_rms * weight.at[i];
  return v;
}

TURNOUT_DEVICE float Sigmoid(float x) { return Reciprocal(1 + Exp2(-kLog2E * x)); }

// The block asks for `count` values to be brought into the L2 cache.
TURNOUT_DEVICE void PrefetchValues(const float* values, int count) {
  if (values == nullptr) return;
  for (int i = Thread() * 32; i < count; i += static_cast<int>(blockDim.x) * 32) PrefetchLine(values + i);
}

}  // namespace turnout::cuda
