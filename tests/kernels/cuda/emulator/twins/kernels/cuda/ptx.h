// The emulated twin of kernels/cuda/ptx.h, which documents these functions.
#pragma once

#include <cmath>
#include <cstdint>
#include <utility>

#include "kernels/cuda/runtime.h"
#include "kernels/numerics.h"
#include "tests/kernels/cuda/emulator/builtins.h"
#include "tests/kernels/cuda/emulator/devices.h"
#include "tests/kernels/cuda/emulator/tensor_core.h"

#define TURNOUT_DEVICE inline
#define TURNOUT_KERNEL(max_threads, min_blocks) void
#define TURNOUT_PARAMS(Type) const Type&
#define TURNOUT_UNROLL
#define TURNOUT_UNROLL_BY(count)

namespace turnout::cuda {

template <typename Params>
using Kernel = void (*)(const Params&);

template <typename Params>
void Launch(Stream& stream, Kernel<Params> kernel, const LaunchShape& shape, const Params& params) {
  emulator::LaunchGrid(stream, shape, [kernel, params] { kernel(params); });
}

template <typename T>
T* SharedMemory() {
  return reinterpret_cast<T*>(emulator::SharedBase());
}

template <typename T>
T Opaque(T value) {
  return value;
}

inline void WaitForPreviousKernel() {}
inline void StartNextKernel() {}
inline int CountUpTo(int* counter, int last) {
  return std::exchange(*counter, *counter >= last ? 0 : *counter + 1);
}
template <int kRegisters>
void YieldRegisters() {}
template <int kRegisters>
void ClaimRegisters() {}

inline float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float Reciprocal(float x) { return 1 / x; }
inline uint32_t AndOr(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) | bits; }
inline uint32_t MakePair(float first, float second) { return ToBf16(first) | uint32_t{ToBf16(second)} << 16; }

inline uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  return MakePair(FromBf16(a) - FromBf16(b), FromBf16(a >> 16) - FromBf16(b >> 16));
}

inline uint32_t ScalePair(uint32_t pair, uint32_t scales, int which) {
  const float scale = FromBf16(scales >> 16 * which);
  return MakePair(FromBf16(pair) * scale, FromBf16(pair >> 16) * scale);
}

using emulator::Mma;

inline uint4 LoadMatrices(const void* shared_row) {
  uint32_t words[4];
  emulator::LoadMatrices(shared_row, words);
  return {words[0], words[1], words[2], words[3]};
}

inline void PrefetchLine(const void*) {}
inline void PrefetchRun(const void*, int) {}
inline void CopyAsync(void* shared, const void* global, bool valid) {
  emulator::StartCopy(shared, global, 16, valid);
}
inline void WaitForCopies() { emulator::LandOwnCopies(); }

using Barrier = uint64_t;
using emulator::InitBarrier;
using emulator::WaitForPhase;
inline void Arrive(Barrier* barrier) { emulator::Arrive(barrier, false); }
inline void ArriveAfterCopies(Barrier* barrier) { emulator::Arrive(barrier, true); }

inline constexpr int kRunArrivals = 32;

inline void CopyRuns(char* shared, int shared_stride, const char* global, int64_t global_stride, int runs,
                     int bytes, Barrier* barrier) {
  const int lane = emulator::CurrentThread() % 32;
  if (lane < runs)
    emulator::StartCopy(shared + lane * shared_stride, global + lane * global_stride, bytes, true);
  ArriveAfterCopies(barrier);
}

}  // namespace turnout::cuda
