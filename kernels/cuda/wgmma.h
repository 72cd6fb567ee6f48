// Hopper's warpgroup matrix product, through CuTe. Tests put an emulated twin ahead of it on the include
// path.
#pragma once

#include <bit>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <tuple>
#include <utility>

#include "kernels/cuda/ptx.h"

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TURNOUT_HAS_WGMMA 0
#else
#define TURNOUT_HAS_WGMMA 1
#endif

namespace turnout::cuda {
namespace wgmma_internal {

namespace gmma = cute::SM90::GMMA;
inline constexpr auto kK = gmma::Major::K;

template <int kColumns>
using Instruction = std::tuple_element_t<
    std::countr_zero(unsigned{kColumns} / 32),
    std::tuple<gmma::MMA_64x32x16_F32BF16BF16_RS<kK, kK>, gmma::MMA_64x64x16_F32BF16BF16_RS<kK, kK>,
               gmma::MMA_64x128x16_F32BF16BF16_RS<kK, kK>, gmma::MMA_64x256x16_F32BF16BF16_RS<kK, kK>>>;

template <int kColumns, size_t... kIndex>
TURNOUT_DEVICE void Issue(float* sums, const uint32_t* a, uint64_t b, std::index_sequence<kIndex...>) {
  Instruction<kColumns>::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]...);
}

}  // namespace wgmma_internal

// Orders copies that this thread has seen land before the tensor cores' reads.
TURNOUT_DEVICE void FenceSharedForWgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers across this point.
template <int kCount>
TURNOUT_DEVICE void PinRegisters(float (&sums)[kCount]) {
  TURNOUT_UNROLL
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

// Four warps start sums += a * b over 32 values of k. Each warp's `a` is two fragments as for Mma, and `sums`
// is kColumns / 8 of Mma's. Column n of b is 64 bytes at `shared_b + 128 n`, under the 128-byte swizzle.
template <int kColumns>
TURNOUT_DEVICE void StartWgmma(float* sums, uint32_t (&a)[8], const char* shared_b) {
  cute::GmmaDescriptor b;
  b.bitfield.leading_byte_offset_ = 1;
  b.bitfield.stride_byte_offset_ = 1024 >> 4;
  b.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  const uint64_t descriptor = b.desc_ | (SharedAddress(shared_b) & 0x3ffff) >> 4;
  TURNOUT_UNROLL
  for (uint32_t& word : a) cute::warpgroup_fence_operand(word);
  cute::warpgroup_arrive();
  wgmma_internal::Issue<kColumns>(sums, a, descriptor, std::make_index_sequence<kColumns / 2>());
  wgmma_internal::Issue<kColumns>(sums, a + 4, descriptor + (32 >> 4),
                                  std::make_index_sequence<kColumns / 2>());
  cute::warpgroup_commit_batch();
}

// Waits for all but the newest `kPending` products.
template <int kPending>
TURNOUT_DEVICE void WaitForWgmma() {
  cute::warpgroup_wait<kPending>();
}

}  // namespace turnout::cuda
