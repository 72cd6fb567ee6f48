#include "tools/cli/device.h"

#include "absl/strings/str_cat.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/reference_backend.h"

namespace turnout {

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(std::string_view device, int threads) {
  if (device == "reference") return MakeReferenceBackend();
  if (device == "cpu" || device == "auto") return MakeCpuBackend(threads);
  if (device == "cuda" || device.starts_with("cuda:")) {
    return absl::UnimplementedError("this build has no CUDA back end; build with TURNOUT_CUDA=1 ./run build");
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the device \"", device, "\" is not auto, cpu, cuda, cuda:N or reference"));
}

}  // namespace turnout
