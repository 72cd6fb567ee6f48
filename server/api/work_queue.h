// Threads for the slow part of taking a request (parsing, templating, tokenizing), so that I/O never waits.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace turnout {

class WorkQueue {
 public:
  explicit WorkQueue(int threads);
  // Runs the tasks that remain.
  ~WorkQueue();

  // `bytes` is the size of the request that `task` holds. Returns RESOURCE_EXHAUSTED, and does not run the
  // task, if too much is waiting.
  absl::Status Admit(int64_t bytes, std::function<void()> task);
  // For work on a request that was admitted earlier.
  void Post(std::function<void()> task);

 private:
  struct Task {
    int64_t bytes;
    std::function<void()> run;
  };

  void Work();

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  int64_t waiting_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace turnout
