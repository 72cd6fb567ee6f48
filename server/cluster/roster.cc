#include "server/cluster/roster.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/cluster/worker_wire.h"
#include "spdlog/spdlog.h"

namespace turnout {

absl::Status Roster::Seat::Readiness() const {
  if (state == State::kReady) return absl::OkStatus();
  std::string problem = "is not ready yet";
  if (state == State::kUnresponsive) problem = "has stopped responding";
  if (state == State::kDead) problem = absl::StrCat("has failed: ", failure.message());
  return absl::UnavailableError(absl::StrFormat("worker %s (pid %d) %s", assignment.id(), pid, problem));
}

Roster::Roster(std::vector<worker::Assignment> assignments, Listener listener)
    : listener_(std::move(listener)) {
  for (worker::Assignment& assignment : assignments) seats_.push_back({.assignment = std::move(assignment)});
  watcher_ = std::thread(&Roster::WatchHeartbeats, this);
}

Roster::~Roster() {
  Close();
  watcher_.join();
}

void Roster::Close() {
  absl::MutexLock lock(mutex_);
  closed_ = true;
}

absl::Status Roster::Host(WorkerStream& stream) {
  worker::WorkerMessage message;
  if (!stream.Read(message) || !message.has_hello()) {
    return absl::InvalidArgumentError("a worker's first message must be its hello");
  }
  Outbox<worker::CoordinatorMessage> outbox(
      [&](const worker::CoordinatorMessage& next) { stream.Write(next); });
  ASSIGN_OR_RETURN(Seat * seat, Claim(message.hello(), outbox));
  while (stream.Read(message)) Hear(*seat, message);
  Bury(*seat, absl::UnavailableError("its connection closed"));
  stream.Cancel();
  return absl::OkStatus();
}

absl::StatusOr<Roster::Seat*> Roster::Claim(const worker::Hello& hello,
                                            Outbox<worker::CoordinatorMessage>& outbox) {
  absl::MutexLock lock(mutex_);
  for (Seat& seat : seats_) {
    if (seat.state != State::kVacant || (!hello.role().empty() && hello.role() != seat.role())) continue;
    seat.state = State::kLoading;
    seat.pid = hello.pid();
    seat.outbox = &outbox;
    worker::CoordinatorMessage message;
    *message.mutable_assignment() = seat.assignment;
    outbox.Post(std::move(message));
    return &seat;
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the cluster needs no more ", hello.role(), hello.role().empty() ? "" : " ", "workers"));
}

void Roster::Hear(Seat& seat, const worker::WorkerMessage& message) {
  {
    absl::MutexLock lock(mutex_);
    seat.missed_heartbeats = 0;
    if (seat.state == State::kUnresponsive) {
      spdlog::info("Worker {} responds again", seat.assignment.id());
      seat.state = State::kReady;
    } else if (seat.state == State::kLoading && message.has_ready()) {
      seat.ready = message.ready();
      seat.state = State::kReady;
    }
  }
  if (message.has_events()) listener_.on_events(FromWire(message.events()));
  if (message.has_failure()) Bury(seat, FromWire(message.failure()));
}

void Roster::Bury(Seat& seat, const absl::Status& cause) {
  absl::Status outage;
  {
    absl::MutexLock lock(mutex_);
    if (seat.state == State::kDead) return;
    seat.state = State::kDead;
    seat.failure = cause;
    seat.outbox = nullptr;
    if (!serving_ || closed_) return;
    outage = seat.Readiness();
  }
  spdlog::error("{}", outage.message());
  listener_.on_outage(outage);
}

// Counts its own wake-ups rather than reading a clock, so a pause of the whole machine condemns nobody.
void Roster::WatchHeartbeats() {
  while (true) {
    absl::Status outage;
    {
      absl::MutexLock lock(mutex_);
      if (mutex_.AwaitWithTimeout(absl::Condition(&closed_), kHeartbeatInterval)) return;
      for (Seat& seat : seats_) {
        if (seat.state != State::kReady || ++seat.missed_heartbeats <= kMissedHeartbeats) continue;
        seat.state = State::kUnresponsive;
        outage = seat.Readiness();
        spdlog::error("{}", outage.message());
      }
    }
    if (!outage.ok()) listener_.on_outage(outage);
  }
}

void Roster::AbortStart(const absl::Status& error) {
  absl::MutexLock lock(mutex_);
  aborted_.Update(error);
}

absl::Status Roster::StartError() const {
  for (const Seat& seat : seats_) {
    if (seat.state == State::kDead) return {seat.failure.code(), seat.Readiness().message()};
  }
  return aborted_;
}

absl::Status Roster::AwaitSeats(size_t first) {
  const auto is_settled = [&] {
    return !StartError().ok() || std::ranges::all_of(std::span(seats_).subspan(first), [](const Seat& seat) {
      return seat.state == State::kReady;
    });
  };
  mutex_.Await(absl::Condition(&is_settled));
  return StartError();
}

absl::StatusOr<TokenLimits> Roster::AwaitReady() {
  absl::MutexLock lock(mutex_);
  // The attention worker sizes its KV cache from the memory that is left, so it is the last to get ready.
  RETURN_IF_ERROR(AwaitSeats(1));
  Seat& attention = seats_.front();
  const auto has_joined = [&] { return attention.state != State::kVacant || !StartError().ok(); };
  mutex_.Await(absl::Condition(&has_joined));
  RETURN_IF_ERROR(StartError());
  worker::CoordinatorMessage message;
  for (const Seat& seat : std::span(seats_).subspan(1)) {
    message.mutable_peers()->add_expert_addresses(seat.ready.address());
  }
  attention.outbox->Post(std::move(message));
  RETURN_IF_ERROR(AwaitSeats(0));

  for (const Seat& seat : seats_) {
    if (seat.ready.numerics_class() == attention.ready.numerics_class()) continue;
    return absl::FailedPreconditionError(
        absl::StrFormat("workers must compute alike, but %s is of the class \"%s\" and %s of \"%s\"",
                        attention.assignment.id(), attention.ready.numerics_class(), seat.assignment.id(),
                        seat.ready.numerics_class()));
  }
  serving_ = true;
  return FromWire(attention.ready.limits());
}

void Roster::PostToAttention(worker::CoordinatorMessage message) {
  absl::MutexLock lock(mutex_);
  if (seats_.front().outbox != nullptr) seats_.front().outbox->Post(std::move(message));
}

absl::Status Roster::Readiness() const {
  absl::MutexLock lock(mutex_);
  // Last seat first: a lost expert worker takes the attention worker with it, and is the cause to report.
  for (auto seat = seats_.rbegin(); seat != seats_.rend(); ++seat) RETURN_IF_ERROR(seat->Readiness());
  return absl::OkStatus();
}

std::vector<WorkerInfo> Roster::Workers() const {
  constexpr const char* kStateNames[] = {"vacant", "loading", "ready", "unresponsive", "dead"};
  absl::MutexLock lock(mutex_);
  std::vector<WorkerInfo> workers;
  workers.reserve(seats_.size());
  for (const Seat& seat : seats_) {
    workers.push_back({.id = seat.assignment.id(),
                       .role = seat.role(),
                       .state = kStateNames[static_cast<int>(seat.state)],
                       .pid = seat.pid,
                       .address = seat.ready.address(),
                       .device = seat.ready.device(),
                       .experts = seat.ready.experts()});
  }
  return workers;
}

}  // namespace turnout
