// The emulated twin of kernels/cuda/wgmma.h, which documents these functions.
#pragma once

#include "kernels/cuda/ptx.h"

#define TURNOUT_HAS_WGMMA 1

namespace turnout::cuda {

inline void FenceSharedForWgmma() {}

template <int kCount>
void PinRegisters(float (&)[kCount]) {}

template <int kColumns>
void StartWgmma(float* sums, uint32_t (&a)[8], const char* shared_b) {
  emulator::StartWgmma(kColumns, sums, a, shared_b);
}

template <int kPending>
void WaitForWgmma() {
  emulator::RunDeferred(kPending);
}

}  // namespace turnout::cuda
