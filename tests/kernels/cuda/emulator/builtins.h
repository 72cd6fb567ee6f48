// The types, variables and functions that nvcc gives device code, as far as the kernels use them.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "tests/kernels/cuda/emulator/block.h"

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

#define threadIdx (::turnout::emulator::Index{static_cast<unsigned>(::turnout::emulator::CurrentThread())})
#define blockDim \
  (::turnout::emulator::Index{static_cast<unsigned>(::turnout::emulator::CurrentLaunch().threads)})
#define blockIdx (::turnout::emulator::CurrentLaunch().block)
#define gridDim (::turnout::emulator::CurrentLaunch().grid)

namespace turnout::emulator {

template <typename T>
struct Exchanged {
  T value;
  int argument;
  T result;
};

// Each lane gets `Function()(all lanes, its own number)`.
template <typename T, typename Function>
T Exchange(T value, int argument, Function) {
  Exchanged<T> own = {value, argument};
  InWarp(&own, [](void* const* lanes) {
    const auto at = [lanes](int lane) -> Exchanged<T>& { return *static_cast<Exchanged<T>*>(lanes[lane]); };
    for (int lane = 0; lane < 32; ++lane) at(lane).result = Function()(at, lane);
  });
  return own.result;
}

// Each lane gets `Function()(so far, a lane's value, that lane, its own value)` over all lanes.
template <typename Function>
uint32_t Reduce(uint32_t value, uint32_t start, Function) {
  return Exchange(value, start, [](auto at, int own) {
    uint32_t result = at(own).argument;
    for (int lane = 0; lane < 32; ++lane) result = Function()(result, at(lane).value, lane, at(own).value);
    return result;
  });
}

}  // namespace turnout::emulator

namespace turnout::cuda {

using std::max;
using std::min;

inline void __syncthreads() { emulator::SynchronizeBlock(false); }
inline int __syncthreads_or(bool flag) { return emulator::SynchronizeBlock(flag); }
inline void __syncwarp() {
  emulator::InWarp(nullptr, [](void* const*) {});
}

template <typename T>
T __shfl_sync(uint32_t, T value, int source) {
  return emulator::Exchange(value, source, [](auto at, int lane) { return at(at(lane).argument).value; });
}

template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, int flips) {
  return __shfl_sync(mask, value, emulator::CurrentThread() % 32 ^ flips);
}

template <typename T>
T __shfl_up_sync(uint32_t mask, T value, int distance) {
  const int lane = emulator::CurrentThread() % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}

inline uint32_t __reduce_max_sync(uint32_t, uint32_t value) {
  return emulator::Reduce(value, value, [](uint32_t a, uint32_t b, int, uint32_t) { return max(a, b); });
}

inline uint32_t __reduce_min_sync(uint32_t, uint32_t value) {
  return emulator::Reduce(value, value, [](uint32_t a, uint32_t b, int, uint32_t) { return min(a, b); });
}

inline uint32_t __ballot_sync(uint32_t, bool flag) {
  return emulator::Reduce(flag, 0,
                          [](uint32_t bits, uint32_t set, int lane, uint32_t) { return bits | set << lane; });
}

inline uint32_t __match_any_sync(uint32_t, int value) {
  return emulator::Reduce(value, 0, [](uint32_t bits, uint32_t other, int lane, uint32_t own) {
    return bits | uint32_t{other == own} << lane;
  });
}

// Fibers are never interrupted.
template <typename T>
T atomicAdd(T* address, T value) {
  return (*address += value) - value;
}

template <typename T>
T __ldcg(const T* address) {
  return *address;
}

inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __clz(uint32_t bits) { return std::countl_zero(bits); }
inline int __ffs(uint32_t bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline int __float2int_rn(float x) { return static_cast<int>(std::lrint(x)); }
inline uint32_t __float2uint_rn(float x) { return static_cast<uint32_t>(std::llrint(x)); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= ((uint64_t{high} << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

}  // namespace turnout::cuda
