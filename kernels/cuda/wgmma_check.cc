#include "kernels/cuda/wgmma_check.h"

#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/cuda/gemm_planner.h"

namespace turnout::cuda {

absl::StatusOr<bool> WgmmaMatchesMma(Stream& stream, WeightLoader& loader) {
  if (stream.properties().architecture != 90) return false;
  constexpr int kRows = 64;
  constexpr int kSlots = 32;
  constexpr int kCols = 256;
  const TensorView random = {
      .dtype = Dtype::kSynthetic, .rows = kRows, .cols = kCols, .row_stride = kCols, .deviation = 1};
  // Magnitudes spread over many binades, since that is where adders differ.
  std::vector<uint16_t> input(size_t{kSlots} * kCols);
  for (size_t i = 0; i < input.size(); ++i) input[i] = (MixBits(i) & 0x87ff) | 0x3800;
  const size_t input_bytes = input.size() * sizeof(uint16_t);
  constexpr size_t kOutputBytes = sizeof(float) * kSlots * kRows;
  ASSIGN_OR_RETURN(const Handle device_input, stream.Allocate(input_bytes));
  ASSIGN_OR_RETURN(const Handle device_output, stream.Allocate(kOutputBytes));
  stream.Copy(device_input.get(), input.data(), input_bytes);

  for (const WeightFormat format :
       {WeightFormat::kBf16, WeightFormat::kInt8, WeightFormat::kInt4, WeightFormat::kMxfp4}) {
    ASSIGN_OR_RETURN(const auto matrix, loader.LoadMatrix({.format = format, .parts = {{random}}}));
    std::vector<char> outputs[2];
    for (const bool wgmma : {false, true}) {
      stream.Zero(device_output.get(), kOutputBytes);
      LaunchGemm(stream,
                 {.weights = matrix->packed,
                  .input = static_cast<const uint16_t*>(device_input.get()),
                  .slots = kSlots,
                  .epilogue = Epilogue::kStoreF32,
                  .output = device_output.get(),
                  .output_stride = kRows},
                 {.wgmma = wgmma, .tile = kSlots, .warps = 4, .stages = 2, .blocks = 1});
      outputs[wgmma].resize(kOutputBytes);
      stream.Copy(outputs[wgmma].data(), device_output.get(), kOutputBytes);
    }
    RETURN_IF_ERROR(stream.Synchronize());
    if (outputs[0] != outputs[1]) return false;
  }
  return true;
}

}  // namespace turnout::cuda
