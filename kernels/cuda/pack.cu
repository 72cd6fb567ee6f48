// Quantises and repacks a checkpoint's tensors on the device.
#include "kernels/cuda/weight_blocks.h"

namespace turnout::cuda {
namespace {

constexpr int kThreads = 256;

struct SourceRow {
  TensorView view;  // Has no columns for a row past the end, which then reads as zeros.
  int row;
};

TURNOUT_DEVICE SourceRow FindRow(const PackParams& p, int row) {
  if (row >= p.packed.rows) return {};
  if (p.gated) return {p.parts[row % 2], row / 2};
  int part = 0;
  for (; row >= p.parts[part].rows; ++part) row -= p.parts[part].rows;
  return {p.parts[part], row};
}

TURNOUT_DEVICE bool IsOutOfRange(const QuantizedGroup& group) {
  int magnitudes = 0;
  for (const int8_t code : group.codes) magnitudes |= code & 7;
  return group.scale > Mxfp4Codes::kMaxExponent && magnitudes != 0;
}

// A thread packs one group of two rows: a quad's share of a block.
template <typename Block>
TURNOUT_KERNEL(kThreads, 1)
PackKernel(TURNOUT_PARAMS(PackParams) p) {
  WaitForPreviousKernel();
  const int64_t index = int64_t{blockIdx.x} * kThreads + Thread();
  const int quad = index % 8;
  const int group = index / 8 % p.packed.groups();
  const int tile = index / 8 / p.packed.groups();
  if (tile >= p.packed.row_tiles()) return;
  char* block = p.packed.Tile(p.matrix, tile) + group * BlockBytes(Block::kFormat);
  const int first_col = group * kWeightGroup;

  [[maybe_unused]] QuantizedGroup rows[2];
  TURNOUT_UNROLL
  for (int odd = 0; odd < 2; ++odd) {
    const SourceRow source = FindRow(p, tile * kTileRows + 2 * quad + odd);
    if constexpr (Block::kFormat == WeightFormat::kBf16) {
      for (int lane = 4 * quad; lane < 4 * quad + 4; ++lane) {
        for (int pair = odd; pair < 8; pair += 2) {
          const int col = first_col + BlockColumn(lane, pair);
          Block::Pair(block, lane, pair) =
              col < source.view.cols
                  ? MakePair(source.view.At(source.row, col), source.view.At(source.row, col + 1))
                  : 0;
        }
      }
    } else {
      rows[odd] = QuantizeGroup(Block::kFormat, source.view, source.row, first_col);
      if (Block::kFormat == WeightFormat::kMxfp4 && IsOutOfRange(rows[odd])) *p.out_of_range = 1;
    }
  }
  if constexpr (Block::kFormat != WeightFormat::kBf16) Block::Pack(block, quad, rows);
}

}  // namespace

void LaunchPack(Stream& stream, const PackParams& params) {
  const int64_t threads = int64_t{params.packed.row_tiles()} * params.packed.groups() * 8;
  WithBlockType(params.packed.format, [&]<typename Block>(Block) {
    Launch(stream, PackKernel<Block>,
           {.blocks_x = static_cast<int>(CeilDiv(threads, kThreads)), .threads = kThreads}, params);
  });
}

}  // namespace turnout::cuda
