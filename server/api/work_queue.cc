#include "server/api/work_queue.h"

#include <utility>

namespace turnout {
namespace {

constexpr int64_t kMaxWaitingBytes = int64_t{512} << 20;
constexpr size_t kMaxWaitingTasks = 16384;

}  // namespace

WorkQueue::WorkQueue(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

WorkQueue::~WorkQueue() {
  absl::MutexLock lock(mutex_);
  closing_ = true;
  changed_.SignalAll();
}

absl::Status WorkQueue::Admit(int64_t bytes, std::function<void()> task) {
  absl::MutexLock lock(mutex_);
  if (waiting_bytes_ + bytes > kMaxWaitingBytes || tasks_.size() >= kMaxWaitingTasks) {
    return absl::ResourceExhaustedError("Too many requests are waiting to be read. Try again later");
  }
  waiting_bytes_ += bytes;
  tasks_.push_back({bytes, std::move(task)});
  changed_.Signal();
  return absl::OkStatus();
}

void WorkQueue::Post(std::function<void()> task) {
  absl::MutexLock lock(mutex_);
  tasks_.push_back({0, std::move(task)});
  changed_.Signal();
}

void WorkQueue::Work() {
  while (true) {
    std::function<void()> run;
    {
      absl::MutexLock lock(mutex_);
      while (tasks_.empty() && !closing_) changed_.Wait(&mutex_);
      if (tasks_.empty()) return;
      run = std::move(tasks_.front().run);
      waiting_bytes_ -= tasks_.front().bytes;
      tasks_.pop_front();
    }
    run();
  }
}

}  // namespace turnout
