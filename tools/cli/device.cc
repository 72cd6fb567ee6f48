#include "tools/cli/device.h"

#include "absl/strings/str_cat.h"
#include "kernels/reference/reference_backend.h"

namespace turnout {

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(std::string_view device, int /*threads*/) {
  if (device == "reference") return MakeReferenceBackend();
  return absl::InvalidArgumentError(absl::StrCat("the device \"", device, "\" is not in this build"));
}

}  // namespace turnout
