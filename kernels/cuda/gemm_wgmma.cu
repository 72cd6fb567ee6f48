// The GEMM on Hopper's wgmma, for many slots. Weights are unpacked into registers; activations stay in shared
// memory.
#include "kernels/cuda/gemm_pipeline.h"
#include "kernels/cuda/wgmma.h"

namespace turnout::cuda {
namespace {

#if TURNOUT_HAS_WGMMA
// One group is unpacked while the tensor cores take the one before it.
template <int kColumns, typename Block>
TURNOUT_DEVICE void MultiplyTask(const GemmLaunch& g, const GemmTask& task, Pipeline<Block, 2>& pipeline) {
  constexpr int kBlockBytes = BlockBytes(Block::kFormat);
  float sums[kColumns / 2] = {};
  PinRegisters(sums);
  int previous_stage = -1;
  TURNOUT_UNROLL_BY(1)
  for (int left = g.params.weights.groups(); left > 0; left -= 2, pipeline.Advance()) {
    const char* blocks = pipeline.weights() + Warp() * 2 * kBlockBytes;
    uint32_t a[2][8];
    pipeline.WaitUntilFilled();
    FenceSharedForWgmma();
    TURNOUT_UNROLL
    for (int group = 0; group < 2; ++group) {
      Block::Unpack(blocks + group * kBlockBytes, Lane(), a[group]);
      StartWgmma<kColumns>(sums, a[group], pipeline.input() + 64 * group);
      WaitForWgmma<1>();
      if (group == 0 && previous_stage >= 0) pipeline.Release(previous_stage);
    }
    previous_stage = pipeline.stage();
  }
  WaitForWgmma<0>();
  PinRegisters(sums);
  pipeline.Release(previous_stage);
  WriteSums<Block>(g.params, task, LoadBias(g.params, task), sums);
}
#endif

template <typename Block, int kMaxTile>
TURNOUT_KERNEL(32 * (MaxWgmmaWarps(kMaxTile) + 4), 1)
WgmmaGemmKernel([[maybe_unused]] TURNOUT_PARAMS(GemmLaunch) g) {
#if TURNOUT_HAS_WGMMA
  RunGemm<Block, true, kMaxTile>(g, [&](const GemmTask& task, auto& pipeline) {
    // An expert's last round is often short.
    const int slots = __shfl_sync(kAllLanes, task.round.slots, 0);
    if (slots > kMaxTile / 2) {
      MultiplyTask<kMaxTile>(g, task, pipeline);
    } else if (slots > kMaxTile / 4) {
      MultiplyTask<kMaxTile / 2>(g, task, pipeline);
    } else {
      MultiplyTask<kMaxTile / 4>(g, task, pipeline);
    }
  });
#endif
}

}  // namespace

void LaunchWgmmaGemm(Stream& stream, const GemmParams& params, const GemmPlan& plan) {
  WithBlockType(params.weights.format, [&]<typename Block>(Block) {
    LaunchGemmKernel(stream, plan.tile > 128 ? WgmmaGemmKernel<Block, 256> : WgmmaGemmKernel<Block, 128>,
                     params, plan);
  });
}

}  // namespace turnout::cuda
