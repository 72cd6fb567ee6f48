// Hands messages, in order, to a function that may block, so that their senders never do.
#pragma once

#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace turnout {

template <typename Message>
class Outbox {
 public:
  // After each `heartbeat` of silence, an empty message is delivered.
  explicit Outbox(std::function<void(Message)> deliver, absl::Duration heartbeat = absl::InfiniteDuration())
      : deliver_(std::move(deliver)), heartbeat_(heartbeat), thread_(&Outbox::Run, this) {}

  // Delivers what is left first.
  ~Outbox() {
    {
      absl::MutexLock lock(mutex_);
      closed_ = true;
    }
    thread_.join();
  }

  void Post(Message message) {
    absl::MutexLock lock(mutex_);
    queue_.push_back(std::move(message));
  }

 private:
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !queue_.empty(); }

  void Run() {
    for (bool closed = false; !closed;) {
      std::vector<Message> messages;
      {
        absl::MutexLock lock(mutex_);
        if (!mutex_.AwaitWithTimeout(absl::Condition(this, &Outbox::HasWork), heartbeat_))
          queue_.emplace_back();
        messages.swap(queue_);
        closed = closed_;
      }
      for (Message& message : messages) deliver_(std::move(message));
    }
  }

  std::function<void(Message)> deliver_;
  absl::Duration heartbeat_;
  absl::Mutex mutex_;
  std::vector<Message> queue_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace turnout
