// Tensor-core instructions on the host. Their layouts come from CuTe, so a kernel's mistake is not repeated
// here.
#pragma once

#include <cstdint>

namespace turnout::emulator {

// Each is called by a whole warp.
void Mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1);
void LoadMatrices(const void* shared_row, uint32_t* four_words);
// Two steps of k, which read shared memory and write `sums` only when they are waited for.
void StartWgmma(int columns, float* sums, const uint32_t* a, const char* shared_b);

}  // namespace turnout::emulator
