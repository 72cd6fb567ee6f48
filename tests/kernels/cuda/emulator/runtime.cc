// The emulated twin of the runtime wrapper. Work runs as soon as it is queued.
#include "kernels/cuda/runtime.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/synchronization/mutex.h"
#include "tests/kernels/cuda/emulator/devices.h"
#include "tests/kernels/cuda/emulator/guarded_memory.h"

namespace turnout::cuda {
namespace {

struct Grid {
  LaunchShape shape;
  std::function<void()> kernel;
};
using Graph = std::vector<Grid>;

// A handle's deleter gets only the address.
class Allocations {
 public:
  static Handle Add(size_t bytes) {
    auto memory = std::make_unique<emulator::GuardedMemory>(bytes);
    char* data = memory->data();
    const absl::MutexLock lock(Get().mutex_);
    Get().by_address_[data] = std::move(memory);
    return {data, Remove};
  }

 private:
  static void Remove(void* data) {
    const absl::MutexLock lock(Get().mutex_);
    Get().by_address_.erase(data);
  }

  static Allocations& Get() {
    static Allocations allocations;
    return allocations;
  }

  absl::Mutex mutex_;
  std::map<void*, std::unique_ptr<emulator::GuardedMemory>> by_address_;
};

}  // namespace

struct Stream::State {
  emulator::Device device;
  absl::Status status;
  std::optional<Graph> recording;
  std::minstd_rand random;

  void Run(const Grid& grid) {
    const auto [blocks_x, blocks_y, threads, shared_bytes] = grid.shape;
    CHECK(blocks_x > 0 && blocks_y > 0 && blocks_y < 65536 && shared_bytes <= device.shared_bytes);
    std::vector<unsigned> blocks(size_t{1} * blocks_x * blocks_y);
    std::iota(blocks.begin(), blocks.end(), 0);
    if (device.order == emulator::Order::kBackward) std::ranges::reverse(blocks);
    if (device.order == emulator::Order::kShuffled) std::ranges::shuffle(blocks, random);
    for (const unsigned block : blocks) {
      if (!status.ok()) return;
      status = emulator::RunBlock({.block = {block % blocks_x, block / blocks_x},
                                   .grid = {static_cast<unsigned>(blocks_x), static_cast<unsigned>(blocks_y)},
                                   .threads = threads,
                                   .shared_bytes = shared_bytes,
                                   .order = device.order,
                                   .seed = random(),
                                   .kernel = grid.kernel});
    }
  }
};

absl::StatusOr<std::unique_ptr<Stream>> Stream::Open(int device) {
  const emulator::Device& found = emulator::kDevices.at(device);
  return std::unique_ptr<Stream>(
      new Stream({found.name, found.architecture, found.multiprocessors, found.shared_bytes},
                 std::make_unique<State>(found)));
}

Stream::Stream(DeviceProperties properties, std::unique_ptr<State> state)
    : properties_(std::move(properties)), state_(std::move(state)) {}

Stream::~Stream() = default;

int64_t Stream::FreeBytes() { return int64_t{2} << 30; }
absl::StatusOr<Handle> Stream::Allocate(size_t bytes) { return Allocations::Add(bytes); }
absl::StatusOr<Handle> Stream::AllocatePinned(size_t bytes) { return Allocations::Add(bytes); }
absl::StatusOr<Handle> Stream::CreateEvent() { return NoHandle(); }

void Stream::Copy(void* to, const void* from, size_t bytes) {
  CHECK(!state_->recording.has_value());
  std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
}

void Stream::Zero(void* device_memory, size_t bytes) { std::memset(device_memory, 0, bytes); }
void Stream::BeginCapture() { state_->recording.emplace(); }

Handle Stream::EndCapture() {
  return {new Graph(*std::exchange(state_->recording, std::nullopt)),
          [](void* p) { delete static_cast<Graph*>(p); }};
}

void Stream::Replay(const Handle& graph) {
  for (const Grid& grid : *static_cast<const Graph*>(graph.get())) state_->Run(grid);
}

void Stream::Record(const Handle&) {}
absl::Status Stream::Wait(const Handle&) { return Synchronize(); }

absl::Status Stream::Synchronize() {
  CHECK(!state_->recording.has_value());
  return state_->status;
}

}  // namespace turnout::cuda

void turnout::emulator::LaunchGrid(cuda::Stream& stream, const cuda::LaunchShape& shape,
                                   std::function<void()> kernel) {
  cuda::Stream::State& state = stream.state();
  if (state.recording.has_value()) {
    state.recording->push_back({shape, std::move(kernel)});
  } else {
    state.Run({shape, std::move(kernel)});
  }
}
