// An asynchronous HTTP/1.1 server with server-sent events. It knows nothing of what the requests mean.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace turnout {

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpRequest {
  // The value of a header whose name is given in lower case, or empty.
  std::string_view Header(std::string_view name) const;

  std::string method;
  std::string path;     // Without the query, and still percent-encoded.
  HttpHeaders headers;  // Names are in lower case.
  std::string body;
  // If the request could not be read, the status to answer with and why. The other fields hold what was read.
  int refusal_status = 0;
  std::string refusal;
};

// The way back for one request: either one Reply, or StartEvents and then Sends. Any thread may call it, and
// nothing waits. Callbacks must be quick, and may run inside the call. Once the client has gone, calls do
// nothing.
class HttpResponder {
 public:
  virtual ~HttpResponder() = default;

  virtual void Reply(int status, HttpHeaders headers, std::string body) = 0;
  virtual void StartEvents(HttpHeaders headers) = 0;
  // `sent` runs once the system has taken the events, and only then may more be sent. Without it, these are
  // the stream's last.
  virtual void SendEvents(std::string events, std::function<void()> sent) = 0;
  // `abandoned` runs if the connection closes, or has closed, before the reply is complete.
  virtual void OnAbandoned(std::function<void()> abandoned) = 0;
};

// Runs on an I/O thread, so it must be quick.
using HttpHandler = std::function<void(HttpRequest, std::shared_ptr<HttpResponder>)>;

struct HttpOptions {
  std::string host;
  int port = 0;
  int threads = 1;
  size_t max_body_bytes = 0;
  // For all the requests that are partly received.
  size_t max_arriving_bytes = size_t{1} << 30;
  std::chrono::milliseconds idle_timeout{0};
  // For a client that stops sending its request or reading its reply.
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(60);
  // How often timeouts are checked.
  std::chrono::milliseconds tick = std::chrono::seconds(5);
  // While this holds, an event stream that was silent for a tick gets a comment line. When it does not, the
  // client's own timeout is left to run.
  std::function<bool()> healthy;
};

class HttpServer {
 public:
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(HttpOptions options, HttpHandler handler);
  // Gives replies in progress a moment, closes the connections and waits until no responder is held.
  virtual ~HttpServer() = default;

  // Numeric, and in brackets if it is IPv6.
  virtual std::string host() const = 0;
  virtual int port() const = 0;
};

// Returns the error that listening on this address would give now.
absl::Status CheckCanListen(const std::string& host, int port);

}  // namespace turnout
