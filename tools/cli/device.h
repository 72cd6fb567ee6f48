// Makes the back end that a --device value names.
#pragma once

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace turnout {

// `device` is auto, cpu, cuda, cuda:N or reference. `threads` is for the CPU back end.
absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(std::string_view device, int threads);

// Also refuses a GPU that fails the short form of `turnout check`, since CI cannot vouch for it.
absl::StatusOr<std::unique_ptr<Backend>> MakeCheckedBackend(std::string_view device, int threads);

}  // namespace turnout
