// Holds a request's reply from when it is made until its caller reads it, without ever making the writer
// wait.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/cluster/inference.h"

namespace turnout {

struct ReplyLimits {
  // A stream is given up when a piece has waited this long for its reader.
  absl::Duration stall_timeout = absl::Seconds(60);
  // Enough for the 20 likeliest tokens at each position of a 131,072-token prompt.
  int64_t max_unread_bytes = int64_t{512} << 20;
};

// Any thread may call it. The reader is called with no lock held.
class ReplyQueue {
 public:
  ReplyQueue(int choices, Inference::Delivery delivery, const ReplyLimits& limits);

  // `usage` is what the piece adds to the request's total. The reply ends when every choice has finished. If
  // a limit is passed, it ends in an error. Returns false once it has failed.
  bool Add(v1::Choice piece, const v1::Usage& usage, absl::Time now);
  // Does nothing if the reply has ended.
  void Fail(absl::Status error);
  // See Generation::Read.
  void Read(Generation::Reader reader);

 private:
  absl::Status Store(v1::Choice piece, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void UnlockAndDeliver() ABSL_UNLOCK_FUNCTION(mutex_);

  const bool streamed_;
  const ReplyLimits limits_;

  absl::Mutex mutex_;
  int unfinished_choices_ ABSL_GUARDED_BY(mutex_);
  v1::GenerateResponse last_ ABSL_GUARDED_BY(mutex_);  // The usage and, unless streamed, the choices.
  std::vector<v1::GenerateResponse> unread_ ABSL_GUARDED_BY(mutex_);
  int64_t unread_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time unread_since_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> end_ ABSL_GUARDED_BY(mutex_);
  Generation::Reader reader_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace turnout
