#include "server/api/gateway.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/api/openai_reply.h"
#include "server/api/openai_request.h"

namespace turnout {
namespace {

constexpr std::string_view kModelPathPrefix = "/v1/models/";
constexpr size_t kMaxRequestIdBytes = 256;

std::string PercentDecode(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    std::string byte;
    const bool escape =
        text.size() >= 3 && text[0] == '%' && absl::HexStringToBytes(text.substr(1, 2), &byte);
    decoded += escape ? std::string_view(byte) : text.substr(0, 1);
    text.remove_prefix(escape ? 3 : 1);
  }
  return decoded;
}

// One request, from its arrival to the end of its reply. Whichever callback is due next holds it.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(Inference& inference, WorkQueue& work, HttpRequest request,
           std::shared_ptr<HttpResponder> responder)
      : inference_(inference), work_(work), request_(std::move(request)), responder_(std::move(responder)) {}

  void Start(const std::vector<std::string>& cors_origins) {
    AddCommonHeaders(cors_origins);
    if (request_.refusal_status == 429) return FailIfError(absl::ResourceExhaustedError(request_.refusal));
    if (request_.refusal_status != 0) return Reply(request_.refusal_status, RefusalJson(request_.refusal));
    if (request_.method == "OPTIONS") return responder_->Reply(204, std::move(headers_), "");

    const Route* route = FindRoute();
    if (route == nullptr) {
      return Reply(404, RefusalJson(absl::StrCat("There is no endpoint ", request_.path.substr(0, 256),
                                                 ". The OpenAI API is under /v1")));
    }
    if ((request_.method == "HEAD" ? "GET" : request_.method) != route->method) {
      headers_.emplace_back("Allow", route->method);
      return Reply(405, RefusalJson(absl::StrCat("This endpoint takes ", route->method)));
    }
    // What has no body is quick, and answering it here keeps health checks from waiting behind other work.
    FailIfError(route->method == "GET" ? (this->*route->answer)() : AnswerLater(*route));
  }

 private:
  struct Route {
    std::string_view method;
    std::string_view path;
    absl::Status (Exchange::*answer)();
  };

  const Route* FindRoute() const {
    static constexpr auto kRoutes = std::to_array<Route>({
        {"POST", "/v1/chat/completions", &Exchange::Chat},
        {"POST", "/v1/completions", &Exchange::Complete},
        {"POST", "/tokenize", &Exchange::Tokenize},
        {"POST", "/detokenize", &Exchange::Detokenize},
        {"GET", "/v1/models", &Exchange::DescribeModel<ModelListJson>},
        {"GET", kModelPathPrefix, &Exchange::DescribeModel<ModelJson>},
        {"GET", "/tokenizer_info", &Exchange::DescribeModel<TokenizerInfoJson>},
        {"GET", "/v1/cluster", &Exchange::DescribeCluster},
        {"GET", "/health", &Exchange::Health},
    });
    std::string_view path = absl::StripSuffix(request_.path, "/");
    if (path.starts_with(kModelPathPrefix)) path = kModelPathPrefix;
    const auto* found = std::ranges::find(kRoutes, path, &Route::path);
    return found == kRoutes.end() ? nullptr : found;
  }

  void AddCommonHeaders(const std::vector<std::string>& cors_origins) {
    const std::string_view id = request_.Header("x-request-id");
    const bool usable =
        !id.empty() && id.size() <= kMaxRequestIdBytes && absl::c_all_of(id, absl::ascii_isprint);
    request_id_ = usable ? std::string(id) : RandomId();
    headers_.emplace_back("X-Request-Id", request_id_);

    if (!cors_origins.empty()) headers_.emplace_back("Vary", "Origin");
    const std::string_view origin = request_.Header("origin");
    const auto allows = [&](const std::string& allowed) { return allowed == "*" || allowed == origin; };
    if (origin.empty() || absl::c_none_of(cors_origins, allows)) return;
    headers_.emplace_back("Access-Control-Allow-Origin", origin);
    headers_.emplace_back("Access-Control-Expose-Headers", "X-Request-Id, Retry-After");
    if (request_.method != "OPTIONS") return;
    headers_.emplace_back("Access-Control-Allow-Methods", "GET, POST");
    headers_.emplace_back("Access-Control-Allow-Headers", request_.Header("access-control-request-headers"));
    headers_.emplace_back("Access-Control-Max-Age", "600");
  }

  absl::Status AnswerLater(const Route& route) {
    RETURN_IF_ERROR(inference_.Authenticate(authorization()));
    return work_.Admit(request_.body.size(), [self = shared_from_this(), answer = route.answer] {
      self->FailIfError(std::invoke(answer, *self));
    });
  }

  absl::Status Health() {
    RETURN_IF_ERROR(inference_.Readiness());
    Reply(200, R"({"status":"ok"})");
    return absl::OkStatus();
  }

  template <std::string (*kFormat)(const v1::Model&)>
  absl::Status DescribeModel() {
    v1::GetModelRequest request;
    std::string_view name = request_.path;
    if (absl::ConsumePrefix(&name, kModelPathPrefix)) request.set_model(PercentDecode(name));
    return ReplyWith(inference_.GetModel(authorization(), request), kFormat);
  }

  absl::Status DescribeCluster() {
    return ReplyWith(inference_.GetCluster(authorization(), {}), ClusterJson);
  }

  absl::Status Tokenize() {
    ASSIGN_OR_RETURN(const v1::TokenizeRequest request, ParseTokenizeRequest(request_.body));
    return ReplyWith(inference_.Tokenize(authorization(), request), TokensJson);
  }

  absl::Status Detokenize() {
    ASSIGN_OR_RETURN(const v1::DetokenizeRequest request, ParseDetokenizeRequest(request_.body));
    return ReplyWith(inference_.Detokenize(authorization(), request), DetokenizedJson);
  }

  absl::Status Chat() { return Generate(ParseChatRequest(request_.body)); }
  absl::Status Complete() { return Generate(ParseCompletionRequest(request_.body)); }

  absl::Status Generate(absl::StatusOr<OpenAiRequest> parsed) {
    std::string().swap(request_.body);
    ASSIGN_OR_RETURN(OpenAiRequest request, std::move(parsed));
    if (request.generate.model().empty()) {
      ASSIGN_OR_RETURN(const v1::Model model, inference_.GetModel(authorization(), {}));
      request.generate.set_model(model.name());
    }
    const auto delivery = request.form.stream ? Inference::Delivery::kStreamed : Inference::Delivery::kWhole;
    auto generation = inference_.Generate(authorization(), request.generate, delivery);
    if (!generation.ok()) return WithClientFieldNames(generation.status(), request.form);
    generation_ = *std::move(generation);
    writer_.emplace(request.form, request.generate.model());

    responder_->OnAbandoned([weak = weak_from_this()] {
      if (const std::shared_ptr<Exchange> self = weak.lock()) self->generation_->Cancel();
    });
    if (request.form.stream) {
      responder_->StartEvents(std::move(headers_));
      StreamNext();
    } else {
      AwaitWhole();
    }
    return absl::OkStatus();
  }

  // Nothing more is read until the socket has taken the last events, so a slow client's backlog stays in the
  // generation, which bounds it.
  void StreamNext() {
    generation_->Read([self = shared_from_this()](const Generation::Update& update) {
      std::function<void()> sent;
      if (!update.last) sent = [self] { self->StreamNext(); };
      self->responder_->SendEvents(self->writer_->Events(update), std::move(sent));
    });
  }

  void AwaitWhole() {
    generation_->Read([self = shared_from_this()](Generation::Update update) {
      if (!update.status.ok()) return self->FailIfError(update.status);
      // With logprobs, a whole reply can take long enough to write that other streams would stutter.
      self->work_.Post([self, response = std::move(update.responses.front())] {
        self->Reply(200, self->writer_->Whole(response));
      });
    });
  }

  template <typename Response>
  absl::Status ReplyWith(const absl::StatusOr<Response>& response, std::string (*format)(const Response&)) {
    if (response.ok()) Reply(200, format(*response));
    return response.status();
  }

  void FailIfError(const absl::Status& status) {
    if (status.ok()) return;
    const int code = HttpStatusOf(status);
    if (code == 401) headers_.emplace_back("WWW-Authenticate", "Bearer");
    if (code == 429 || code == 503) headers_.emplace_back("Retry-After", "1");
    // The message could quote a prompt, so it stays out of the log.
    if (code == 500 && !absl::IsCancelled(status)) {
      spdlog::error("Request {} failed with {}", request_id_, absl::StatusCodeToString(status.code()));
    }
    Reply(code, ErrorJson(status));
  }

  void Reply(int status, std::string json) {
    headers_.emplace_back("Content-Type", "application/json");
    responder_->Reply(status, std::move(headers_), std::move(json));
  }

  std::string_view authorization() const { return request_.Header("authorization"); }

  Inference& inference_;
  WorkQueue& work_;
  HttpRequest request_;
  std::shared_ptr<HttpResponder> responder_;
  std::string request_id_;
  HttpHeaders headers_;
  std::optional<CompletionWriter> writer_;
  std::unique_ptr<Generation> generation_;
};

}  // namespace

HttpHandler MakeGateway(Inference& inference, WorkQueue& work, std::vector<std::string> cors_origins) {
  return [&inference, &work, cors_origins = std::move(cors_origins)](
             HttpRequest request, std::shared_ptr<HttpResponder> responder) {
    std::make_shared<Exchange>(inference, work, std::move(request), std::move(responder))
        ->Start(cors_origins);
  };
}

}  // namespace turnout
