// The back end for NVIDIA GPUs of compute capability 8.0 or later.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace turnout {

// NotFound if the machine has no NVIDIA GPU; any other error means that it has one that cannot be used.
absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int device);

}  // namespace turnout
