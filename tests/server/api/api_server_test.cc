// What needs a back end under the test's control. tests/clients has the rest, through real clients.
#include "server/api/api_server.h"

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <grpcpp/create_channel.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <list>
#include <thread>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "server/api/http_server.h"
#include "server/cluster/coordinator.h"
#include "tests/server/cluster/scripted_backend.h"
#include "turnout/v1/inference.grpc.pb.h"

namespace turnout {
namespace {

using std::chrono_literals::operator""h;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;
using Health = grpc::health::v1::HealthCheckResponse;

constexpr std::string_view kLastChunk = "\r\n0\r\n\r\n";

int PortOf(const std::string& address) { return std::stoi(address.substr(address.rfind(':') + 1)); }

class Client {
 public:
  explicit Client(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval patience{.tv_sec = 60};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    const sockaddr_in address{
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    CHECK_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  }
  Client(const Client&) = delete;
  ~Client() { close(socket_); }

  Client& Send(std::string_view bytes) {
    CHECK_EQ(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
    return *this;
  }
  Client& Get(std::string_view path) { return Send(absl::StrCat("GET ", path, " HTTP/1.1\r\n\r\n")); }
  Client& Post(std::string_view path, std::string_view body) {
    return Send(absl::StrCat("POST ", path, " HTTP/1.1\r\nContent-Length: ", body.size(), "\r\n\r\n", body));
  }

  // Reads until `wanted` has come, or the server closes, which shows as "<closed>".
  std::string ReadUntil(std::string_view wanted) {
    std::string text;
    std::array<char, 4096> buffer;
    for (size_t searched = 0; text.find(wanted, searched) == std::string::npos;) {
      searched = text.size() - std::min(text.size(), wanted.size());
      const ssize_t count = recv(socket_, buffer.data(), buffer.size(), 0);
      if (count <= 0) return text + (count == 0 ? "<closed>" : "<error>");
      text.append(buffer.data(), count);
    }
    return text;
  }

 private:
  int socket_;
};

class ApiServerTest : public testing::Test {
 protected:
  void Serve() { coordinator_->Serve(ByteModel(), backend_); }
  int http_port() const { return PortOf(server_->http_address()); }

  static v1::GenerateRequest Request(int n) {
    v1::GenerateRequest request;
    request.add_prompts()->set_text("a");
    request.set_n(n);
    return request;
  }

  ScriptedBackend backend_{/*context_tokens=*/100'000, /*max_requests=*/512};
  std::unique_ptr<Coordinator> coordinator_ = Coordinator::Create({});
  std::unique_ptr<ApiServer> server_ =
      ApiServer::Start({.http_port = 0, .grpc_port = 0}, *coordinator_).value();
  std::shared_ptr<grpc::Channel> channel_ =
      grpc::CreateChannel(server_->grpc_address(), grpc::InsecureChannelCredentials());
  std::unique_ptr<v1::Inference::Stub> stub_ = v1::Inference::NewStub(channel_);
};

TEST_F(ApiServerTest, HealthFollowsLoadingServingAndDraining) {
  grpc::ClientContext context;
  const auto watch = grpc::health::v1::Health::NewStub(channel_)->Watch(&context, {});
  const auto expect = [&](std::string_view http_status, Health::ServingStatus grpc_status) {
    EXPECT_THAT(Client(http_port()).Get("/health").ReadUntil("}"),
                StartsWith(absl::StrCat("HTTP/1.1 ", http_status)));
    Health health;
    EXPECT_TRUE(watch->Read(&health));
    EXPECT_EQ(health.status(), grpc_status);
  };
  expect("503", Health::NOT_SERVING);
  EXPECT_THAT(Client(http_port()).Post("/v1/completions", R"({"prompt": "a"})").ReadUntil("}"),
              AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("still loading")));
  Serve();
  expect("200", Health::SERVING);
  coordinator_->Drain(absl::ZeroDuration());
  expect("503", Health::NOT_SERVING);
  context.TryCancel();
  watch->Finish();
}

TEST_F(ApiServerTest, NamesAPortThatIsTaken) {
  const int grpc_port = PortOf(server_->grpc_address());
  EXPECT_THAT(ApiServer::Start({.http_port = http_port(), .grpc_port = 0}, *coordinator_).status().message(),
              HasSubstr(absl::StrCat(http_port(), ": Address already in use")));
  EXPECT_THAT(ApiServer::Start({.http_port = 0, .grpc_port = grpc_port}, *coordinator_).status().message(),
              HasSubstr(absl::StrCat(grpc_port, ": Address already in use")));
}

TEST_F(ApiServerTest, AClosedConnectionCancelsQueuedAndRunningWork) {
  Serve();
  size_t sequences = 0;
  for (const std::string_view stream : {"true", "false"}) {
    for (const int steps : {0, 3}) {
      sequences += 4;
      {
        Client client(http_port());
        client.Post("/v1/completions", absl::StrCat(R"({"prompt": "a", "n": 4, "stream": )", stream, "}"));
        ASSERT_TRUE(backend_.AwaitSubmitted(sequences));
        for (int step = 0; step < steps; ++step) backend_.Step();
      }
      ASSERT_TRUE(backend_.AwaitCancelled(sequences));
    }
  }
}

TEST_F(ApiServerTest, TheRoleWaitsForTheFirstTokenAndAFailureIsAnEvent) {
  Serve();
  Client client(http_port());
  client.Post("/v1/chat/completions", R"({"messages": [{"role": "user", "content": "a"}], "stream": true})");
  EXPECT_THAT(client.ReadUntil("\r\n\r\n"), AllOf(StartsWith("HTTP/1.1 200"), Not(HasSubstr("data:"))));
  backend_.Step();
  EXPECT_THAT(client.ReadUntil(R"("content":"x")"), HasSubstr(R"("role":"assistant")"));
  backend_.Break(absl::UnavailableError("lost a worker"));
  backend_.Step();
  EXPECT_THAT(client.ReadUntil(kLastChunk),
              AllOf(HasSubstr(R"(data: {"error":{"message":"lost a worker")"), Not(HasSubstr("[DONE]"))));
  EXPECT_THAT(client.Get("/health").ReadUntil("}"), StartsWith("HTTP/1.1 503"));
}

TEST_F(ApiServerTest, AFullServerRefusesMoreButStaysHealthy) {
  Serve();
  std::list<Client> streams;
  for (int i = 0; i < 512; ++i) {
    streams.emplace_back(http_port()).Post("/v1/completions", R"({"prompt": "a", "stream": true})");
  }
  ASSERT_TRUE(backend_.AwaitSubmitted(512));
  EXPECT_THAT(Client(http_port()).Get("/health").ReadUntil("}"), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(
      Client(http_port()).Post("/v1/completions", R"({"prompt": "a"})").ReadUntil("}"),
      AllOf(StartsWith("HTTP/1.1 429"), HasSubstr("Retry-After: 1"), HasSubstr("rate_limit_exceeded")));
  backend_.StepUntilIdle();
  for (Client& stream : streams) EXPECT_THAT(stream.ReadUntil(kLastChunk), HasSubstr("data: [DONE]\n\n"));
}

TEST_F(ApiServerTest, AStalledReaderHoldsNobodyUpAndLosesNothing) {
  Serve();
  // About 25 MB of events, more than the sockets hold.
  Client stalled(http_port());
  stalled.Post("/v1/completions", R"({"prompt": "a", "stream": true, "logprobs": 20, "max_tokens": 60000})");
  ASSERT_TRUE(backend_.AwaitSubmitted(1));
  for (int step = 0; step < 50'000; ++step) backend_.Step();
  Client other(http_port());
  other.Post("/v1/completions", R"({"prompt": "a", "stream": true, "max_tokens": 1})");
  ASSERT_TRUE(backend_.AwaitSubmitted(2));
  backend_.Step();
  EXPECT_THAT(other.ReadUntil(kLastChunk), HasSubstr("[DONE]"));

  backend_.StepUntilIdle();
  const std::string reply = stalled.ReadUntil(kLastChunk);
  std::string events;
  for (size_t at = reply.find("\r\n\r\n") + 4; at < reply.size();) {
    const size_t start = reply.find("\r\n", at) + 2;
    const size_t size = std::stoul(reply.substr(at, start - at), nullptr, 16);
    ASSERT_EQ(reply.substr(start + size, 2), "\r\n");
    events += reply.substr(start, size);
    at = start + size + 2;
  }
  size_t at = 0;
  for (int token = 0; token < 60'000 && at != std::string::npos; ++token) {
    at = events.find(absl::StrCat("\"text_offset\":[", token, "]"), at);
  }
  EXPECT_NE(at, std::string::npos);
}

TEST_F(ApiServerTest, ACancelledGrpcCallStopsItsWork) {
  Serve();
  grpc::ClientContext streamed;
  const auto stream = stub_->GenerateStream(&streamed, Request(2));
  grpc::ClientContext unary;
  const std::jthread caller([&] {
    v1::GenerateResponse response;
    EXPECT_EQ(stub_->Generate(&unary, Request(2), &response).error_code(), grpc::StatusCode::CANCELLED);
  });
  EXPECT_TRUE(backend_.AwaitSubmitted(4));
  backend_.Step();
  v1::GenerateResponse piece;
  EXPECT_TRUE(stream->Read(&piece));
  streamed.TryCancel();
  unary.TryCancel();
  EXPECT_TRUE(backend_.AwaitCancelled(4));
}

TEST_F(ApiServerTest, CallsWithVeryShortDeadlinesLeaveNothingBehind) {
  Serve();
  for (int call = 0; call < 300; ++call) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::microseconds(call * 10));
    v1::GenerateResponse response;
    const grpc::Status status = call % 2 == 0 ? stub_->Generate(&context, Request(1), &response)
                                              : stub_->GenerateStream(&context, Request(1))->Finish();
    EXPECT_EQ(status.error_code(), grpc::StatusCode::DEADLINE_EXCEEDED);
  }
  EXPECT_TRUE(backend_.AwaitCancelled(backend_.submitted().size()));
}

TEST_F(ApiServerTest, ShuttingDownEndsEveryConnection) {
  Serve();
  Client idle(http_port());
  idle.Get("/health").ReadUntil("}");
  Client streaming(http_port());
  streaming.Post("/v1/completions", R"({"prompt": "a", "stream": true})").ReadUntil("\r\n\r\n");
  coordinator_->Drain(absl::ZeroDuration());
  server_.reset();
  EXPECT_THAT(streaming.ReadUntil("<closed>"), AllOf(HasSubstr("shutting down"), HasSubstr("<closed>")));
  EXPECT_EQ(idle.ReadUntil("<closed>"), "<closed>");
}

TEST(HttpServerTest, BoundsTheBytesOfRequestsThatAreStillArriving) {
  const auto answer = [](const HttpRequest& request, const std::shared_ptr<HttpResponder>& responder) {
    responder->Reply(request.refusal.empty() ? 200 : request.refusal_status, {}, "{}");
  };
  const auto server =
      HttpServer::Start(
          {.host = "127.0.0.1", .max_body_bytes = 1 << 20, .max_arriving_bytes = 100'000, .idle_timeout = 1h},
          answer)
          .value();
  EXPECT_THAT(Client(server->port()).Post("/", std::string(200'000, 'a')).ReadUntil("}"),
              StartsWith("HTTP/1.1 429"));
  Client client(server->port());
  for (int i = 0; i < 5; ++i) {
    EXPECT_THAT(client.Post("/", std::string(90'000, 'a')).ReadUntil("}"), StartsWith("HTTP/1.1 200"));
  }
}

TEST(HttpServerTest, ClosesSilentConnectionsAndCommentsOnQuietStreams) {
  const auto answer = [](const HttpRequest&, const std::shared_ptr<HttpResponder>& responder) {
    responder->StartEvents({});
  };
  const HttpOptions options{.host = "127.0.0.1",
                            .threads = 3,
                            .idle_timeout = 1s,
                            .stall_timeout = 1s,
                            .tick = 10ms,
                            .healthy = [] { return true; }};
  const auto server = HttpServer::Start(options, answer).value();
  Client quiet(server->port());
  quiet.Get("/");
  Client idle(server->port());
  EXPECT_EQ(Client(server->port()).Send("GET / HT").ReadUntil("<closed>"), "<closed>");
  EXPECT_EQ(idle.ReadUntil("<closed>"), "<closed>");
  EXPECT_THAT(quiet.ReadUntil(": waiting\n\n"), HasSubstr(": waiting\n\n"));
}

}  // namespace
}  // namespace turnout
