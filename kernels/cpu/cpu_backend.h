// The tuned back end for CPUs, which picks its SIMD instructions at run time.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace turnout {

// `threads` counts the calling thread; 0 means one for each core that this process may use.
absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(int threads);

}  // namespace turnout
