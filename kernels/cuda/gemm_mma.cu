// The GEMM on mma.sync, where a warp multiplies one row tile: for few slots, and for GPUs without wgmma.
#include "kernels/cuda/gemm_pipeline.h"

namespace turnout::cuda {
namespace {

template <typename Block, int kTile, int kGroups>
TURNOUT_DEVICE void MultiplyTask(const GemmLaunch& g, const GemmTask& task,
                                 Pipeline<Block, kGroups>& pipeline) {
  constexpr int kBlockBytes = BlockBytes(Block::kFormat);
  const float2 bias = LoadBias(g.params, task);
  // Columns past the round's end repeat its last slot, since a stage may have no room for them.
  int offsets[kTile / 8];
  TURNOUT_UNROLL
  for (int n = 0; n < kTile / 8; ++n) {
    const int slot = min(8 * n + Lane() % 8, task.round.slots - 1);
    offsets[n] = slot * 128 + (Lane() / 8 ^ slot % 8) * 16;
  }

  float sums[kTile / 2] = {};
  for (int left = g.params.weights.groups(); left > 0; left -= kGroups, pipeline.Advance()) {
    const char* blocks = pipeline.weights() + Warp() * kGroups * kBlockBytes;
    const char* input = pipeline.input();
    const auto multiply_group = [&](int group) {
      uint32_t a[8];
      Block::Unpack(blocks + group * kBlockBytes, Lane(), a);
      TURNOUT_UNROLL
      for (int n = 0; n < kTile / 8; ++n) {
        const uint4 b = LoadMatrices(input + group / 2 * g.plan.tile * 128 + (offsets[n] ^ group % 2 * 64));
        Mma(sums + 4 * n, a, b.x, b.y);
        Mma(sums + 4 * n, a + 4, b.z, b.w);
      }
    };
    pipeline.WaitUntilFilled();
    if (left >= kGroups) {
      TURNOUT_UNROLL
      for (int group = 0; group < kGroups; ++group) multiply_group(group);
    } else {
      TURNOUT_UNROLL_BY(1)
      for (int group = 0; group < left; group += 2) {
        multiply_group(group);
        multiply_group(group + 1);
      }
    }
    pipeline.Release(pipeline.stage());
  }
  WriteSums<Block>(g.params, task, bias, sums);
}

template <typename Block, int kTile>
TURNOUT_KERNEL(32 * (kMaxMmaWarps + 1 + InputWarps(false, kTile)), kTile <= 16 ? 2 : 1)
MmaGemmKernel(TURNOUT_PARAMS(GemmLaunch) g) {
  RunGemm<Block, false, kTile>(
      g, [&](const GemmTask& task, auto& pipeline) { MultiplyTask<Block, kTile>(g, task, pipeline); });
}

}  // namespace

void LaunchMmaGemm(Stream& stream, const GemmParams& params, const GemmPlan& plan) {
  WithBlockType(params.weights.format, [&]<typename Block>(Block) {
    LaunchGemmKernel(stream,
                     plan.tile <= 8    ? MmaGemmKernel<Block, 8>
                     : plan.tile <= 16 ? MmaGemmKernel<Block, 16>
                     : plan.tile <= 32 ? MmaGemmKernel<Block, 32>
                                       : MmaGemmKernel<Block, kMaxMmaTile>,
                     params, plan);
  });
}

}  // namespace turnout::cuda
