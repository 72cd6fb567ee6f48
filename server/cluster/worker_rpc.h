// The gRPC side of the worker protocol: ports, the cluster secret, membership streams and expert links. Its
// users see no gRPC types.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/cluster/expert_link.h"

namespace turnout {

namespace worker {
class CoordinatorMessage;
class WorkerMessage;
}  // namespace worker

// One thread may read while another writes. Both return false once the stream has ended.
template <typename In, typename Out>
class MessageStream {
 public:
  virtual ~MessageStream() = default;

  virtual bool Read(In& message) = 0;
  virtual bool Write(const Out& message) = 0;
  // Ends the stream, from any thread.
  virtual void Cancel() = 0;
};

using WorkerStream = MessageStream<worker::WorkerMessage, worker::CoordinatorMessage>;

class CoordinatorStream : public MessageStream<worker::CoordinatorMessage, worker::WorkerMessage> {
 public:
  // Why the stream ended. Call it once, after a read has failed and with no write under way.
  virtual absl::Status Finish() = 0;
};

// Destroying it ends its calls, and waits for their handlers.
class WorkerPort {
 public:
  virtual ~WorkerPort() = default;

  virtual std::string address() const = 0;  // With the port that was bound.
};

// These two listen on HOST:PORT, where port 0 takes any free one. They refuse calls without `secret`, which
// may be empty only on loopback. Each call's handler has a thread to itself.
absl::StatusOr<std::unique_ptr<WorkerPort>> ListenForWorkers(
    const std::string& address, const std::string& secret,
    std::function<absl::Status(WorkerStream&)> on_join);
absl::StatusOr<std::unique_ptr<WorkerPort>> ListenForRows(
    const std::string& address, const std::string& secret,
    std::function<absl::StatusOr<std::string>(const ExpertBatch&)> run);

// Waits until the coordinator can be reached.
absl::StatusOr<std::unique_ptr<CoordinatorStream>> JoinCluster(const std::string& address,
                                                               const std::string& secret);
absl::StatusOr<std::unique_ptr<ExpertLink>> ConnectToExperts(const std::string& address,
                                                             const std::string& secret);

bool IsLoopback(const std::string& address);

}  // namespace turnout
