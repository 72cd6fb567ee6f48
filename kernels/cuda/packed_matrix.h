// Weights as the GPU holds them: in the order in which tensor cores take them.
#pragma once

#include <cstdint>

#include "kernels/cuda/runtime.h"
#include "kernels/formats.h"

namespace turnout::cuda {

inline constexpr int kTileRows = 16;

// Bytes in a block: kTileRows rows of one weight group.
TURNOUT_HOST_DEVICE constexpr int BlockBytes(WeightFormat format) {
  return format == WeightFormat::kBf16   ? 1024
         : format == WeightFormat::kInt8 ? 512 + 32
         : format == WeightFormat::kInt4 ? 256 + 32
                                         : 256 + 16;
}

// [matrix][row tile][group] blocks, filled up with zeros to whole tiles and an even number of groups.
// Fragment rows r and r + 8 are rows 2r and 2r + 1 of the tile, so a thread's two sums are neighbours in the
// output. A gated matrix alternates gate and up rows, so they are a thread's two sums.
struct PackedMatrix {
  char* data = nullptr;
  WeightFormat format = WeightFormat::kBf16;
  int count = 0;
  int rows = 0;
  int cols = 0;

  TURNOUT_HOST_DEVICE int row_tiles() const { return CeilDiv(rows, kTileRows); }
  TURNOUT_HOST_DEVICE int groups() const { return 2 * CeilDiv(cols, 2 * kWeightGroup); }
  TURNOUT_HOST_DEVICE int tile_bytes() const { return groups() * BlockBytes(format); }
  TURNOUT_HOST_DEVICE int64_t bytes() const { return int64_t{count} * row_tiles() * tile_bytes(); }
  TURNOUT_HOST_DEVICE char* Tile(int matrix, int row_tile) const {
    return data + (int64_t{matrix} * row_tiles() + row_tile) * tile_bytes();
  }
};

inline constexpr int kMaxMatrixParts = 3;

struct PackParams {
  PackedMatrix packed;
  int matrix = 0;
  TensorView parts[kMaxMatrixParts];  // In device memory; unused ones have no rows.
  bool gated = false;
  int* out_of_range = nullptr;  // Set to 1 if an MXFP4 scale is above 2^17.
};

// Quantises and repacks one matrix.
void LaunchPack(Stream& stream, const PackParams& params);

}  // namespace turnout::cuda
