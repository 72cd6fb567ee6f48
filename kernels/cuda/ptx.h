// The thin header through which kernels reach PTX. Tests put an emulated twin ahead of it on the include
// path.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "kernels/cuda/runtime.h"

#define TURNOUT_DEVICE __device__ __forceinline__
#define TURNOUT_KERNEL(max_threads, min_blocks) __global__ __launch_bounds__(max_threads, min_blocks) void
#define TURNOUT_PARAMS(Type) const __grid_constant__ Type
#define TURNOUT_PRAGMA(text) _Pragma(#text)
#define TURNOUT_UNROLL TURNOUT_PRAGMA(unroll)
#define TURNOUT_UNROLL_BY(count) TURNOUT_PRAGMA(unroll count)

namespace turnout::cuda {

template <typename Params>
using Kernel = void (*)(Params);

template <typename Params>
void Launch(Stream& stream, Kernel<Params> kernel, const LaunchShape& shape, const Params& params) {
  stream.Launch(reinterpret_cast<const void*>(kernel), shape, &params);
}

// Aligned to 1,024 bytes.
template <typename T>
TURNOUT_DEVICE T* SharedMemory() {
  extern __shared__ __align__(1024) char shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

TURNOUT_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same value, which the compiler must hold as it is: it cannot hoist or split what is computed from it.
TURNOUT_DEVICE int Opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <typename T>
TURNOUT_DEVICE T* Opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// ---- Order between kernels and blocks

// Returns once the previous kernel has ended and its writes are visible.
TURNOUT_DEVICE void WaitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once a thread of every block has called this.
TURNOUT_DEVICE void StartNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Adds one, or returns the counter to zero if it is at `last`, and gives the old value. It publishes this
// block's synchronised writes, and shows it those of the blocks that counted before.
TURNOUT_DEVICE int CountUpTo(int* counter, int last) {
  int old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(counter), "r"(last)
               : "memory");
  return old;
}

// ---- Moving registers between a block's groups of four warps, on sm_90a

template <int kRegisters>
TURNOUT_DEVICE void YieldRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TURNOUT_DEVICE void ClaimRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Arithmetic

TURNOUT_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TURNOUT_DEVICE float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// (x & mask) | bits in one instruction, which the compiler does not find when both are constants.
TURNOUT_DEVICE uint32_t AndOr(uint32_t x, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// A pair is two bf16 numbers in one word, the first in the low half.
TURNOUT_DEVICE uint32_t MakePair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

TURNOUT_DEVICE uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  const __nv_bfloat162 result =
      __hsub2_rn(reinterpret_cast<const __nv_bfloat162&>(a), reinterpret_cast<const __nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(result);
}

// Both numbers of `pair` times number `which` of `scales`.
TURNOUT_DEVICE uint32_t ScalePair(uint32_t pair, uint32_t scales, int which) {
  const auto& both = reinterpret_cast<const __nv_bfloat162&>(scales);
  const __nv_bfloat162 result = __hmul2_rn(reinterpret_cast<const __nv_bfloat162&>(pair),
                                           which == 0 ? __low2bfloat162(both) : __high2bfloat162(both));
  return reinterpret_cast<const uint32_t&>(result);
}

// ---- Tensor cores

// sums[4] += a[4] (16 x 16) times b0, b1 (16 x 8), in the fragment layouts of mma.m16n8k16.
TURNOUT_DEVICE void Mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices of 16-bit numbers; lane 8i + r points at row r of matrix i.
TURNOUT_DEVICE uint4 LoadMatrices(const void* shared_row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(SharedAddress(shared_row)));
  return v;
}

// ---- Asynchronous copies

TURNOUT_DEVICE void PrefetchLine(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// A hint; `global` and `bytes` are multiples of 16.
TURNOUT_DEVICE void PrefetchRun([[maybe_unused]] const void* global, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// Copies 16 bytes, or writes zeros if not `valid`.
TURNOUT_DEVICE void CopyAsync(void* shared, const void* global, bool valid) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.b32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(
          SharedAddress(shared)),
      "l"(global), "r"(static_cast<int>(valid))
      : "memory");
}

// For this thread's copies.
TURNOUT_DEVICE void WaitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A barrier in shared memory. A phase ends when `arrivals` arrivals have come.
using Barrier = uint64_t;

// The block must synchronise before the barrier is used.
TURNOUT_DEVICE void InitBarrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(SharedAddress(barrier)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

TURNOUT_DEVICE void Arrive(Barrier* barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(SharedAddress(barrier))
               : "memory");
}

// Arrives once this thread's copies have landed.
TURNOUT_DEVICE void ArriveAfterCopies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(SharedAddress(barrier)) : "memory");
}

// Waits for the end of the phase of this parity. A new barrier counts as having ended a phase of parity 1.
TURNOUT_DEVICE void WaitForPhase(Barrier* barrier, int parity) {
#if __CUDA_ARCH__ >= 900
#define TURNOUT_MBARRIER_WAIT "mbarrier.try_wait"
#else
#define TURNOUT_MBARRIER_WAIT "mbarrier.test_wait"
#endif
  asm volatile("{ .reg .pred done; again: " TURNOUT_MBARRIER_WAIT
               ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(SharedAddress(barrier)),
               "r"(parity)
               : "memory");
}

#if __CUDA_ARCH__ >= 900
inline constexpr int kRunArrivals = 1;
#else
inline constexpr int kRunArrivals = 32;
#endif

// A whole warp copies up to 32 runs of `bytes` each, and makes kRunArrivals arrivals once they have landed.
TURNOUT_DEVICE void CopyRuns(char* shared, int shared_stride, const char* global, int64_t global_stride,
                             int runs, int bytes, Barrier* barrier) {
  const int lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 900
  if (lane == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(SharedAddress(barrier)),
                 "r"(runs * bytes)
                 : "memory");
  }
  __syncwarp();
  if (lane < runs) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            SharedAddress(shared + lane * shared_stride)),
        "l"(global + lane * global_stride), "r"(bytes), "r"(SharedAddress(barrier))
        : "memory");
  }
#else
  for (int run = 0; run < runs; ++run) {
    for (int i = lane * 16; i < bytes; i += 512) {
      CopyAsync(shared + run * shared_stride + i, global + run * global_stride + i, true);
    }
  }
  ArriveAfterCopies(barrier);
#endif
}

}  // namespace turnout::cuda
