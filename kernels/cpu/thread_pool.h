// Runs the many short parallel loops of a step, at a cost of well under a microsecond each.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace turnout::cpu {

// The cores that this process may run on, but no more than its container's quota of processor time keeps
// busy.
int AvailableCores(const std::filesystem::path& cgroup = "/sys/fs/cgroup");

// Each thread starts on its own run of consecutive items, which keeps its memory reads sequential, and then
// takes from the ends of the others' runs. A loop is over when its items are, so a thread that is asleep or
// has lost its core holds nobody up unless it is in the middle of one. One thread at a time calls `Run`.
class ThreadPool {
 public:
  using Task = absl::FunctionRef<void(int item, int thread)>;

  // `threads` counts the caller, which is thread 0.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls `task` once for each item in [0, items), and returns when all have finished.
  void Run(int items, Task task);

 private:
  struct alignas(8) Range {
    int32_t begin;
    int32_t end;
  };
  struct alignas(64) Share {
    std::atomic<Range> unclaimed;
  };

  Range Claim(int owner, int thread);
  void Drain(int thread);
  void Work(int thread);

  std::vector<Share> shares_;
  alignas(64) std::atomic<uint32_t> loops_ = 0;
  const Task* task_ = nullptr;  // Valid for whoever holds a claimed item.
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> unfinished_ = 0;
  std::vector<std::thread> workers_;
};

}  // namespace turnout::cpu
