#include "kernels/cuda/runtime.h"

#include <cuda_runtime_api.h>

#include <filesystem>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace turnout::cuda {
namespace {

absl::Status ToStatus(cudaError_t error, std::string_view action) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Clears an error that the context survives.
  return {
      error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
      absl::StrCat("CUDA failed to ", action, ": ", cudaGetErrorString(error))};
}

// The runtime reports a missing driver and an old one alike.
bool HasGpuDriver() {
  return std::filesystem::exists("/dev/nvidiactl") || std::filesystem::exists("/dev/dxg");
}

}  // namespace

struct Stream::State {
  int device = 0;
  cudaStream_t stream = nullptr;
  absl::Status status;
  absl::flat_hash_set<const void*> configured_kernels;

  void Note(cudaError_t error, std::string_view action) {
    if (error != cudaSuccess) status.Update(ToStatus(error, action));
  }

  // The current device belongs to the calling thread, and a back end moves between threads.
  cudaStream_t Select() {
    Note(cudaSetDevice(device), "select the GPU");
    return stream;
  }
};

absl::StatusOr<std::unique_ptr<Stream>> Stream::Open(int device) {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorNoDevice || (error == cudaErrorInsufficientDriver && !HasGpuDriver())) {
    return absl::NotFoundError("no NVIDIA GPU is visible");
  }
  RETURN_IF_ERROR(ToStatus(error, "start (Turnout needs driver 580 or later)"));
  if (device < 0 || device >= count) {
    return absl::InvalidArgumentError(
        absl::StrFormat("there is no cuda:%d; %d GPUs are visible", device, count));
  }
  cudaDeviceProp found;
  RETURN_IF_ERROR(ToStatus(cudaGetDeviceProperties(&found, device), "describe the GPU"));
  if (found.major < 8) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s has compute capability %d.%d; Turnout needs 8.0 or later", found.name, found.major, found.minor));
  }
  auto state = std::make_unique<State>();
  state->device = device;
  RETURN_IF_ERROR(ToStatus(cudaSetDevice(device), "open the GPU"));
  RETURN_IF_ERROR(
      ToStatus(cudaStreamCreateWithFlags(&state->stream, cudaStreamNonBlocking), "create a stream"));
  return std::unique_ptr<Stream>(new Stream({.name = found.name,
                                             .architecture = found.major * 10 + found.minor,
                                             .multiprocessors = found.multiProcessorCount,
                                             .shared_bytes = static_cast<int>(found.sharedMemPerBlockOptin)},
                                            std::move(state)));
}

Stream::Stream(DeviceProperties properties, std::unique_ptr<State> state)
    : properties_(std::move(properties)), state_(std::move(state)) {}

Stream::~Stream() { cudaStreamDestroy(state_->Select()); }

int64_t Stream::FreeBytes() {
  size_t free = 0;
  size_t total = 0;
  state_->Select();
  state_->Note(cudaMemGetInfo(&free, &total), "measure free memory");
  return static_cast<int64_t>(free);
}

absl::StatusOr<Handle> Stream::Allocate(size_t bytes) {
  void* memory = nullptr;
  state_->Select();
  RETURN_IF_ERROR(
      ToStatus(cudaMalloc(&memory, bytes), absl::StrCat("allocate ", bytes >> 20, " MiB on the GPU")));
  return Handle(memory, [](void* p) { cudaFree(p); });
}

absl::StatusOr<Handle> Stream::AllocatePinned(size_t bytes) {
  void* memory = nullptr;
  state_->Select();
  RETURN_IF_ERROR(ToStatus(cudaMallocHost(&memory, bytes), absl::StrCat("pin ", bytes >> 20, " MiB")));
  return Handle(memory, [](void* p) { cudaFreeHost(p); });
}

absl::StatusOr<Handle> Stream::CreateEvent() {
  cudaEvent_t event = nullptr;
  state_->Select();
  RETURN_IF_ERROR(ToStatus(cudaEventCreate(&event), "create an event"));
  return Handle(event, [](void* p) { cudaEventDestroy(static_cast<cudaEvent_t>(p)); });
}

void Stream::Copy(void* to, const void* from, size_t bytes) {
  state_->Note(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, state_->Select()), "copy");
}

void Stream::Zero(void* device_memory, size_t bytes) {
  state_->Note(cudaMemsetAsync(device_memory, 0, bytes, state_->Select()), "clear memory");
}

void Stream::Launch(const void* kernel, const LaunchShape& shape, const void* params) {
  cudaStream_t stream = state_->Select();
  if (state_->configured_kernels.insert(kernel).second) {
    state_->Note(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, properties_.shared_bytes),
        "load a kernel");
    // Kernels share a multiprocessor, and so overlap, only if they divide its cache the same way.
    state_->Note(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                      cudaSharedmemCarveoutMaxShared),
                 "load a kernel");
  }
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = dim3(shape.blocks_x, shape.blocks_y),
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                     .stream = stream,
                                     .attrs = &overlap,
                                     .numAttrs = properties_.architecture == 90 ? 1U : 0U};
  void* arguments[] = {const_cast<void*>(params)};
  state_->Note(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

void Stream::BeginCapture() {
  state_->Note(cudaStreamBeginCapture(state_->Select(), cudaStreamCaptureModeRelaxed), "record a graph");
}

Handle Stream::EndCapture() {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  state_->Note(cudaStreamEndCapture(state_->Select(), &graph), "record a graph");
  if (graph == nullptr) return NoHandle();
  state_->Note(cudaGraphInstantiate(&executable, graph), "build a graph");
  cudaGraphDestroy(graph);
  return {executable, [](void* p) { cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(p)); }};
}

void Stream::Replay(const Handle& graph) {
  state_->Note(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph.get()), state_->Select()),
               "replay a graph");
}

void Stream::Record(const Handle& event) {
  state_->Note(cudaEventRecord(static_cast<cudaEvent_t>(event.get()), state_->Select()), "record an event");
}

absl::Status Stream::Wait(const Handle& event) {
  state_->Note(cudaEventSynchronize(static_cast<cudaEvent_t>(event.get())), "run a step");
  return state_->status;
}

absl::Status Stream::Synchronize() {
  state_->Note(cudaStreamSynchronize(state_->Select()), "run queued work");
  return state_->status;
}

}  // namespace turnout::cuda
