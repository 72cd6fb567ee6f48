// Decides whether the second GEMM kernel may be used on this GPU.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/weight_loader.h"

namespace turnout::cuda {

// True if the GPU has wgmma, and a trial in every weight format gives the same bits with it as with mma.sync.
// NVIDIA does not promise that, and a request's answer must not depend on which kernel its batch takes.
absl::StatusOr<bool> WgmmaMatchesMma(Stream& stream, WeightLoader& loader);

}  // namespace turnout::cuda
