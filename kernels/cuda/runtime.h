// The thin wrapper through which the back end reaches the CUDA runtime. Tests link an emulated twin in its
// place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace turnout::cuda {

struct DeviceProperties {
  std::string name;
  int architecture = 0;  // 90 for compute capability 9.0.
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that a block can have.
};

struct LaunchShape {
  int blocks_x = 1;
  int blocks_y = 1;
  int threads = 0;
  int shared_bytes = 0;
};

// Device memory, pinned host memory, an event or a graph, released with the handle.
using Handle = std::unique_ptr<void, void (*)(void*)>;
inline Handle NoHandle() { return {nullptr, nullptr}; }

// One GPU and one stream on it. Calls that return nothing are queued, and the first to fail is reported by
// every later Wait or Synchronize.
class Stream {
 public:
  // NotFound if the machine has no NVIDIA GPU; any other error means that it has one that cannot be used.
  static absl::StatusOr<std::unique_ptr<Stream>> Open(int device);
  ~Stream();

  const DeviceProperties& properties() const { return properties_; }
  int64_t FreeBytes();

  // The contents are unspecified.
  absl::StatusOr<Handle> Allocate(size_t bytes);
  absl::StatusOr<Handle> AllocatePinned(size_t bytes);
  absl::StatusOr<Handle> CreateEvent();

  // Between any two kinds of memory. Pinned memory is read or written when the copy's turn comes.
  void Copy(void* to, const void* from, size_t bytes);
  void Zero(void* device_memory, size_t bytes);
  // The kernel may start before the one before it has ended, so it must call WaitForPreviousKernel.
  void Launch(const void* kernel, const LaunchShape& shape, const void* params);

  // Launches between these two are recorded, not run.
  void BeginCapture();
  Handle EndCapture();
  void Replay(const Handle& graph);

  void Record(const Handle& event);
  absl::Status Wait(const Handle& event);
  absl::Status Synchronize();

  struct State;
  State& state() { return *state_; }

 private:
  Stream(DeviceProperties properties, std::unique_ptr<State> state);

  DeviceProperties properties_;
  std::unique_ptr<State> state_;
};

}  // namespace turnout::cuda
