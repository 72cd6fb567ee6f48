#include "tools/cli/device.h"

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/reference/reference_backend.h"
#include "tools/check/check.h"

namespace turnout {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> MakeGpuBackend([[maybe_unused]] int index) {
#ifdef TURNOUT_CUDA
  return MakeCudaBackend(index);
#else
  return absl::NotFoundError("this build has no CUDA back end; build with TURNOUT_CUDA=1 ./run build");
#endif
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(std::string_view device, int threads) {
  if (device == "reference") return MakeReferenceBackend();
  if (device == "cpu") return MakeCpuBackend(threads);
  if (device == "auto") {
    auto gpu = MakeGpuBackend(0);
    return absl::IsNotFound(gpu.status()) ? MakeCpuBackend(threads) : std::move(gpu);
  }
  int index = 0;
  std::string_view number = device;
  if (device == "cuda" || (absl::ConsumePrefix(&number, "cuda:") && absl::SimpleAtoi(number, &index))) {
    return MakeGpuBackend(index);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the device \"", device, "\" is not auto, cpu, cuda, cuda:N or reference"));
}

absl::StatusOr<std::unique_ptr<Backend>> MakeCheckedBackend(std::string_view device, int threads) {
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, MakeBackend(device, threads));
  if (backend->FreeDeviceBytes().has_value()) {
    RETURN_IF_ERROR(CheckBackend(*backend, CheckSize::kShort, nullptr));
  }
  return backend;
}

}  // namespace turnout
