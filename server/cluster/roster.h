// The coordinator's record of its workers: seats them as they join, hears from them, and notices their loss.
#pragma once

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/cluster/outbox.h"
#include "server/cluster/worker_rpc.h"
#include "server/engine/token_backend.h"
#include "turnout/worker.pb.h"

namespace turnout {

// Workers send heartbeats from a thread that does nothing else, so being busy is not being silent.
inline constexpr absl::Duration kHeartbeatInterval = absl::Milliseconds(500);
inline constexpr int kMissedHeartbeats = 8;

class Roster {
 public:
  // Both are called with no lock held.
  struct Listener {
    EventSink on_events;
    std::function<void(const absl::Status&)> on_outage;
  };

  // There is a seat for each assignment: the attention worker's first, then the expert workers' in order.
  Roster(std::vector<worker::Assignment> assignments, Listener listener);
  ~Roster();

  // Seats a worker and serves it until its stream ends.
  absl::Status Host(WorkerStream& stream);
  // Ends AwaitReady with an error that no worker can report itself.
  void AbortStart(const absl::Status& error);
  absl::StatusOr<TokenLimits> AwaitReady();
  // From now on, workers are expected to leave.
  void Close();

  // The message is dropped if the attention worker is gone.
  void PostToAttention(worker::CoordinatorMessage message);
  absl::Status Readiness() const;
  std::vector<WorkerInfo> Workers() const;

 private:
  enum class State { kVacant, kLoading, kReady, kUnresponsive, kDead };

  struct Seat {
    worker::Assignment assignment;
    State state = State::kVacant;
    int64_t pid = 0;
    worker::Ready ready;
    absl::Status failure;
    int missed_heartbeats = 0;
    Outbox<worker::CoordinatorMessage>* outbox = nullptr;

    std::string role() const { return assignment.has_expert_worker() ? "expert" : "attention"; }
    absl::Status Readiness() const;
  };

  absl::StatusOr<Seat*> Claim(const worker::Hello& hello, Outbox<worker::CoordinatorMessage>& outbox);
  void Hear(Seat& seat, const worker::WorkerMessage& message);
  void Bury(Seat& seat, const absl::Status& cause);
  void WatchHeartbeats();
  absl::Status StartError() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Waits until the seats from `first` on are ready, or the start has failed.
  absl::Status AwaitSeats(size_t first) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Listener listener_;
  mutable absl::Mutex mutex_;
  std::vector<Seat> seats_ ABSL_GUARDED_BY(mutex_);
  absl::Status aborted_ ABSL_GUARDED_BY(mutex_);
  bool serving_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread watcher_;
};

}  // namespace turnout
