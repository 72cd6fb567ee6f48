#include "server/api/http_server.h"

#include <sys/socket.h>

#include <array>
#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <optional>
#include <thread>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"

namespace turnout {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using Tcp = asio::ip::tcp;
// Naming the executor's type spares each operation a type-erased copy of it.
using Executor = asio::io_context::executor_type;
using Socket = Tcp::socket::rebind_executor<Executor>::other;
using Acceptor = Tcp::acceptor::rebind_executor<Executor>::other;
using Timer = asio::steady_timer::rebind_executor<Executor>::other;

constexpr size_t kMaxHeaderBytes = 64 << 10;
// For a reply in progress at shutdown.
constexpr auto kFinishingTime = std::chrono::seconds(2);
// For a client to send the rest of a refused request, and then read why.
constexpr auto kLingeringTime = std::chrono::seconds(30);

// What a server's connections have in common.
struct Shared {
  const HttpOptions options;
  const HttpHandler handler;
  std::atomic<size_t> arriving_bytes = 0;
};

class Connection;

// One I/O thread. Its connections are touched by that thread alone, except in SendEvents.
struct Loop {
  absl::flat_hash_set<Connection*> connections;
  bool stopping = false;
  asio::io_context context{1};
  asio::executor_work_guard<Executor> keep_running = asio::make_work_guard(context);
  std::jthread thread{[this] { context.run(); }};
};

class Connection final : public HttpResponder, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, Loop& loop, Shared& shared)
      : keep_running_(loop.context.get_executor()),
        loop_(loop),
        shared_(shared),
        options_(shared.options),
        socket_(std::move(socket)),
        timer_(loop.context) {}

  void Start() {
    OnLoop([this] {
      if (loop_.stopping) return;
      loop_.connections.insert(this);
      error_code ignored;
      std::ignore = socket_.set_option(Tcp::no_delay(true), ignored);
      ExpectRequest();
      Tick();
    });
  }

  void Stop() {
    if (state_ != State::kAnswering) return Close();
    keep_alive_ = false;
    CloseAfter(kFinishingTime);
  }

  void Reply(int status, HttpHeaders headers, std::string body) override {
    OnLoop([this, status, headers = std::move(headers), body = std::move(body)]() mutable {
      if (status != 204) headers.emplace_back("Content-Length", absl::StrCat(body.size()));
      QueueHead(status, headers);
      if (!head_only_) queued_ += body;
      reply_complete_ = true;
      Flush();
    });
  }

  void StartEvents(HttpHeaders headers) override {
    OnLoop([this, headers = std::move(headers)]() mutable {
      headers.emplace_back("Content-Type", "text/event-stream; charset=utf-8");
      headers.emplace_back("Cache-Control", "no-cache");
      headers.emplace_back("X-Accel-Buffering", "no");
      if (chunked_) headers.emplace_back("Transfer-Encoding", "chunked");
      keep_alive_ &= chunked_;  // HTTP/1.0 ends a stream by closing.
      streaming_ = true;
      QueueHead(200, headers);
      Flush();
    });
  }

  void SendEvents(std::string events, std::function<void()> sent) override {
    std::string bytes = Frame(std::move(events));
    if (!sent && chunked_) bytes += "0\r\n\r\n";
    // `sent` may call this again. That call goes by the loop, so the stack stays shallow.
    if (sent && !in_direct_send_.exchange(true)) {
      const bool done = SendDirectly(bytes);
      if (done) sent();
      in_direct_send_ = false;
      if (done) return;
    }
    OnLoop([this, bytes = std::move(bytes), sent = std::move(sent)]() mutable {
      if (state_ != State::kAnswering) return;
      queued_ += bytes;
      sent_ = std::move(sent);
      reply_complete_ = !sent_;
      Flush();
    });
  }

  void OnAbandoned(std::function<void()> abandoned) override {
    OnLoop([this, abandoned = std::move(abandoned)]() mutable {
      if (state_ == State::kClosed) return abandoned();
      abandoned_ = std::move(abandoned);
    });
  }

 private:
  enum class State { kReading, kAnswering, kLingering, kClosed };

  template <typename Function>
  void OnLoop(Function function) {
    asio::post(loop_.context, [self = shared_from_this(), run = std::move(function)]() mutable { run(); });
  }

  void ExpectRequest() {
    state_ = State::kReading;
    streaming_ = reply_complete_ = false;
    abandoned_ = nullptr;
    last_progress_ = Clock::now();
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(options_.max_body_bytes);
    Parse();
    Read();
  }

  // A read stays pending while the reply is made, since that is how a client's leaving shows.
  void Read() {
    const bool pipeline_full = state_ == State::kAnswering && input_.size() > kMaxHeaderBytes;
    if (reading_ || pipeline_full || state_ == State::kClosed) return;
    reading_ = true;
    socket_.async_read_some(asio::buffer(chunk_),
                            [this, self = shared_from_this()](error_code error, size_t bytes) {
                              reading_ = false;
                              if (error) return Close();
                              if (state_ != State::kLingering) input_.append(chunk_.data(), bytes);
                              if (state_ == State::kReading) {
                                last_progress_ = Clock::now();
                                Parse();
                              }
                              Read();
                            });
  }

  void Parse() {
    size_t used = parser_->got_some() ? 0 : std::min(input_.find_first_not_of("\r\n"), input_.size());
    error_code error;
    while (used < input_.size() && !error && !parser_->is_done()) {
      const bool had_header = parser_->is_header_done();
      used += parser_->put(asio::buffer(input_) + used, error);
      if (!had_header && !error && parser_->is_header_done() && !parser_->is_done() &&
          absl::EqualsIgnoreCase(parser_->get()[http::field::expect], "100-continue")) {
        queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
        Flush();
      }
    }
    input_.erase(0, used);
    arriving_bytes_ += used;
    const bool no_room = (shared_.arriving_bytes += used) > options_.max_arriving_bytes;
    // Beast bounds the header, but not the lines between a body's chunks.
    if (error == http::error::need_more) {
      error = input_.size() > kMaxHeaderBytes ? http::error::header_limit : error_code();
    }
    if (!error && no_room && parser_->is_header_done() && !parser_->is_done())
      error = http::error::buffer_overflow;
    if (error || parser_->is_done()) HandOver(error);
  }

  void HandOver(error_code error) {
    auto& message = parser_->get();
    const std::string_view target = message.target();
    HttpRequest request{.method = message.method_string(),
                        .path = std::string(target.substr(0, target.find('?'))),
                        .body = std::move(message.body())};
    for (const auto& field : message) {
      request.headers.emplace_back(absl::AsciiStrToLower(std::string_view(field.name_string())),
                                   field.value());
    }
    if (error == http::error::body_limit) {
      request.refusal_status = 413;
      request.refusal = absl::StrCat("The body is over the limit of ", options_.max_body_bytes, " bytes");
    } else if (error == http::error::header_limit) {
      request.refusal_status = 431;
      request.refusal = absl::StrCat("The headers are over the limit of ", kMaxHeaderBytes, " bytes");
    } else if (error == http::error::buffer_overflow) {
      request.refusal_status = 429;
      request.refusal = "Too many large requests are arriving at once. Try again later";
    } else if (error) {
      request.refusal_status = 400;
      request.refusal = absl::StrCat("This is not valid HTTP/1.1: ", error.message());
    }
    keep_alive_ = !error && message.keep_alive();
    chunked_ = message.version() >= 11;
    head_only_ = message.method() == http::verb::head;
    state_ = State::kAnswering;
    parser_.reset();
    shared_.arriving_bytes -= std::exchange(arriving_bytes_, 0);
    shared_.handler(std::move(request), shared_from_this());
  }

  void QueueHead(int status, const HttpHeaders& headers) {
    const std::string_view reason = http::obsolete_reason(http::int_to_status(status));
    absl::StrAppend(&queued_, "HTTP/1.1 ", status, " ", reason, "\r\n");
    for (const auto& [name, value] : headers) absl::StrAppend(&queued_, name, ": ", value, "\r\n");
    absl::StrAppend(&queued_, "Connection: ", keep_alive_ ? "keep-alive" : "close", "\r\n\r\n");
  }

  std::string Frame(std::string events) const {
    if (!chunked_ || events.empty()) return events;
    return absl::StrCat(absl::Hex(events.size()), "\r\n", events, "\r\n");
  }

  // Writes on the caller's thread, because waking the loop costs more than all else that is done for a token.
  // Returns false if some of `bytes` is left for the loop to write.
  bool SendDirectly(std::string& bytes) {
    absl::MutexLock lock(lending_mutex_);
    if (!socket_lent_) return false;
    const ssize_t count =
        send(socket_.native_handle(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    bytes.erase(0, std::max<ssize_t>(count, 0));
    last_progress_ = Clock::now();
    socket_lent_ = bytes.empty();
    return bytes.empty();
  }

  // Returns whether it was lent before.
  bool LendSocket(bool lend) {
    absl::MutexLock lock(lending_mutex_);
    return std::exchange(socket_lent_, lend);
  }

  void Flush() {
    if (!writing_.empty() || state_ == State::kClosed) return;
    LendSocket(queued_.empty() && streaming_ && !reply_complete_);
    if (!queued_.empty()) {
      writing_ = std::exchange(queued_, {});
      WriteFrom(0);
    } else if (sent_) {
      std::exchange(sent_, nullptr)();
    } else if (reply_complete_ && keep_alive_) {
      ExpectRequest();
    } else if (reply_complete_) {
      Linger();
    }
  }

  void WriteFrom(size_t offset) {
    last_progress_ = Clock::now();
    socket_.async_write_some(asio::buffer(writing_) + offset,
                             [this, self = shared_from_this(), offset](error_code error, size_t bytes) {
                               if (error) return Close();
                               if (offset + bytes < writing_.size()) return WriteFrom(offset + bytes);
                               std::string().swap(writing_);
                               Flush();
                             });
  }

  // Closing with input unread would reset the connection, and the client might never see the reply.
  void Linger() {
    if (loop_.stopping) return Close();
    state_ = State::kLingering;
    error_code ignored;
    std::ignore = socket_.shutdown(Socket::shutdown_send, ignored);
    CloseAfter(kLingeringTime);
    Read();
  }

  void CloseAfter(Clock::duration delay) {
    closing_ = true;
    timer_.expires_after(delay);
    timer_.async_wait([this, self = shared_from_this()](error_code cancelled) {
      if (!cancelled) Close();
    });
  }

  void Tick() {
    if (closing_ || state_ == State::kClosed) return;
    const auto silence = Clock::now() - last_progress_.load();
    const bool idle = state_ == State::kReading && !parser_->got_some();
    if (state_ == State::kReading || !writing_.empty()) {
      if (silence > (idle ? options_.idle_timeout : options_.stall_timeout)) return Close();
    } else if (streaming_ && silence >= options_.tick && options_.healthy() && LendSocket(false)) {
      queued_ += Frame(": waiting\n\n");
      Flush();
    }
    timer_.expires_after(options_.tick);
    timer_.async_wait([this, self = shared_from_this()](error_code) { Tick(); });
  }

  void Close() {
    const std::shared_ptr<Connection> self = shared_from_this();
    state_ = State::kClosed;
    LendSocket(false);
    loop_.connections.erase(this);
    shared_.arriving_bytes -= std::exchange(arriving_bytes_, 0);
    error_code ignored;
    std::ignore = socket_.close(ignored);
    timer_.cancel();
    if (abandoned_) std::exchange(abandoned_, nullptr)();
    sent_ = nullptr;
  }

  // Another thread may hold this responder after the socket has closed, and the loop must outlast it.
  asio::executor_work_guard<Executor> keep_running_;
  Loop& loop_;
  Shared& shared_;
  const HttpOptions& options_;
  Socket socket_;
  Timer timer_;
  State state_ = State::kReading;
  std::atomic<Clock::time_point> last_progress_;
  bool closing_ = false;

  std::array<char, 16 << 10> chunk_;
  bool reading_ = false;
  std::string input_;
  size_t arriving_bytes_ = 0;  // What the parser holds.
  std::optional<http::request_parser<http::string_body>> parser_;

  bool keep_alive_ = false;
  bool chunked_ = false;
  bool head_only_ = false;
  bool streaming_ = false;
  bool reply_complete_ = false;  // All of it is queued.
  std::string queued_;
  std::string writing_;
  std::function<void()> sent_;
  std::function<void()> abandoned_;

  // Between a stream's writes, the loop lends the socket's sending side to the caller of SendEvents.
  absl::Mutex lending_mutex_;
  bool socket_lent_ ABSL_GUARDED_BY(lending_mutex_) = false;
  std::atomic<bool> in_direct_send_ = false;
};

absl::Status Listen(const std::string& host, int port, Acceptor& acceptor) {
  const auto failure = [&](std::string_view cause) {
    return absl::FailedPreconditionError(absl::StrCat("Cannot listen on ", host, ":", port, ": ", cause));
  };
  if (port < 0 || port > 65535) return failure("ports run from 0 to 65535");
  try {
    const auto found = Tcp::resolver(acceptor.get_executor()).resolve(host, absl::StrCat(port));
    Tcp::endpoint endpoint = *found.begin();
    // A name such as "localhost" has both kinds of address, and more clients reach IPv4.
    for (const auto& entry : found) {
      if (entry.endpoint().address().is_v4() && endpoint.address().is_v6()) endpoint = entry;
    }
    acceptor.open(endpoint.protocol());
    acceptor.set_option(Acceptor::reuse_address(true));
    acceptor.bind(endpoint);
    // The default can be as low as 128, and each client past it in a burst waits a second to try again.
    acceptor.listen(/*backlog=*/65535);
  } catch (const boost::system::system_error& error) {
    return failure(error.code().message());
  }
  return absl::OkStatus();
}

class Server final : public HttpServer {
 public:
  Server(HttpOptions options, HttpHandler handler)
      : shared_{.options = std::move(options), .handler = std::move(handler)},
        loops_(shared_.options.threads),
        acceptor_(loops_[0].context),
        retry_(loops_[0].context) {}

  ~Server() override {
    asio::post(loops_[0].context, [this] {
      error_code ignored;
      std::ignore = acceptor_.close(ignored);
      retry_.cancel();
      StopLoops();
    });
    for (Loop& loop : loops_) loop.thread.join();
  }

  absl::Status Open() {
    RETURN_IF_ERROR(Listen(shared_.options.host, shared_.options.port, acceptor_));
    endpoint_ = acceptor_.local_endpoint();
    asio::post(loops_[0].context, [this] { Accept(); });
    return absl::OkStatus();
  }

  std::string host() const override {
    const std::string address = endpoint_.address().to_string();
    return endpoint_.address().is_v6() ? absl::StrCat("[", address, "]") : address;
  }
  int port() const override { return endpoint_.port(); }

 private:
  void Accept() {
    if (!acceptor_.is_open()) return;
    Loop& loop = loops_[accepted_++ % loops_.size()];
    acceptor_.async_accept(loop.context.get_executor(), [this, &loop](error_code error, Socket socket) {
      if (!acceptor_.is_open()) return;
      if (!error) {
        std::make_shared<Connection>(std::move(socket), loop, shared_)->Start();
        return Accept();
      }
      // Most likely there is no file descriptor left. Trying again at once would spin.
      retry_.expires_after(std::chrono::milliseconds(100));
      retry_.async_wait([this](error_code) { Accept(); });
    });
  }

  void StopLoops() {
    for (Loop& loop : loops_) {
      asio::post(loop.context, [&loop] {
        loop.stopping = true;
        for (Connection* connection : std::vector(loop.connections.begin(), loop.connections.end())) {
          connection->Stop();
        }
        loop.keep_running.reset();
      });
    }
  }

  Shared shared_;
  std::vector<Loop> loops_;
  Acceptor acceptor_;
  Timer retry_;
  Tcp::endpoint endpoint_;
  size_t accepted_ = 0;
};

}  // namespace

std::string_view HttpRequest::Header(std::string_view name) const {
  for (const auto& header : headers) {
    if (header.first == name) return header.second;
  }
  return {};
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(HttpOptions options, HttpHandler handler) {
  auto server = std::make_unique<Server>(std::move(options), std::move(handler));
  RETURN_IF_ERROR(server->Open());
  return server;
}

absl::Status CheckCanListen(const std::string& host, int port) {
  asio::io_context context;
  Acceptor acceptor(context);
  return Listen(host, port, acceptor);
}

}  // namespace turnout
