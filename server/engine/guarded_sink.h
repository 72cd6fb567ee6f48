// An EventSink that can be replaced while another thread delivers to it.
#pragma once

#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/engine/token_backend.h"

namespace turnout {

class GuardedSink {
 public:
  void Set(EventSink sink) {
    absl::MutexLock lock(mutex_);
    sink_ = std::move(sink);
  }

  void Deliver(std::vector<TokenEvent> events) {
    if (events.empty()) return;
    absl::MutexLock lock(mutex_);
    if (sink_) sink_(std::move(events));
  }

 private:
  absl::Mutex mutex_;
  EventSink sink_ ABSL_GUARDED_BY(mutex_);
};

inline TokenEvent ErrorEvent(uint64_t id, absl::Status error) {
  return {.id = id, .finish = FinishReason::kError, .error = std::move(error)};
}

}  // namespace turnout
