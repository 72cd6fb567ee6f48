// Streams from an OpenAI-compatible /v1/completions, with libcurl on epoll.
#include <curl/curl.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "tools/bench/client.h"

namespace turnout::bench {
namespace {

using Json = nlohmann::json;
using Curl = std::unique_ptr<CURL, decltype(&curl_easy_cleanup)>;

constexpr size_t kQuotedBytes = 300;

const Json& Null() {
  static const Json kNull;
  return kNull;
}

// Null if it is missing.
const Json& Member(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? Null() : *found;
}

// Null if there is no such list, or it is empty.
const Json& FirstOf(const Json& object, const char* key) {
  const Json& list = Member(object, key);
  return list.is_array() && !list.empty() ? list[0] : Null();
}

// One request, and the server-sent events that answer it.
struct Exchange {
  static size_t Receive(char* data, size_t, size_t size, Exchange* self) {
    self->unread.append(data, size);
    if (self->streaming && self->HttpCode() == 200) self->ReadLines();
    return size;
  }

  long HttpCode() const {
    long code = 0;
    curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  void ReadLines() {
    const Clock::time_point now = Clock::now();
    size_t done = 0;
    for (size_t end; (end = unread.find('\n', done)) != std::string::npos; done = end + 1) {
      std::string_view line = std::string_view(unread).substr(done, end - done);
      if (absl::ConsumePrefix(&line, "data:")) ReadEvent(absl::StripAsciiWhitespace(line), now);
    }
    unread.erase(0, done);
  }

  void ReadEvent(std::string_view data, Clock::time_point now) {
    if (data == "[DONE]") {
      finished = true;
      return;
    }
    const Json event = Json::parse(data, nullptr, /*allow_exceptions=*/false);
    if (!event.is_object() || !Member(event, "error").is_null()) {
      return trace.status.Update(
          absl::UnknownError(absl::StrCat("the server sent ", data.substr(0, kQuotedBytes))));
    }
    if (const Json& count = Member(Member(event, "usage"), "completion_tokens"); count.is_number_integer()) {
      trace.output_tokens = count;
    }
    const Json& choice = FirstOf(event, "choices");
    if (!choice.is_object()) return;
    const Json& text = Member(choice, "text");
    const bool last = Member(choice, "finish_reason").is_string();
    finished |= last;
    // Some servers close with an event that holds no token.
    if (!last || (text.is_string() && !text.get_ref<const std::string&>().empty()) || trace.pieces.empty()) {
      trace.pieces.push_back(now);
    }
  }

  absl::Status Outcome(CURLcode code) const {
    if (code != CURLE_OK) return absl::UnavailableError(absl::StrCat(url, ": ", curl_easy_strerror(code)));
    if (HttpCode() != 200) {
      return absl::UnknownError(
          absl::StrCat(url, ": HTTP ", HttpCode(), " ", unread.substr(0, kQuotedBytes)));
    }
    if (streaming && !finished) return absl::DataLossError(absl::StrCat(url, ": the stream ended early"));
    return absl::OkStatus();
  }

  Curl curl{curl_easy_init(), curl_easy_cleanup};
  std::string url;
  std::string body;
  std::string unread;
  bool streaming = false;
  bool finished = false;
  Trace trace;
};

class HttpClient final : public Client {
 public:
  HttpClient(const BenchOptions& options, const Json& extra_body) : options_(options) {
    std::string_view root = options.url;
    for (const std::string_view suffix : {"/", "/completions", "/v1"}) absl::ConsumeSuffix(&root, suffix);
    root_ = root;
    request_ = {{"max_tokens", options.output_tokens},
                {"ignore_eos", true},
                {"temperature", options.temperature},
                {"stream", true},
                {"stream_options", {{"include_usage", true}}}};
    if (options.top_k > 0) request_["top_k"] = options.top_k;
    request_.merge_patch(extra_body);

    headers_ = curl_slist_append(nullptr, "Content-Type: application/json");
    headers_ = curl_slist_append(headers_, "Expect:");
    if (!options.api_key.empty()) {
      headers_ = curl_slist_append(headers_, absl::StrCat("Authorization: Bearer ", options.api_key).c_str());
    }
    curl_multi_setopt(multi_, CURLMOPT_SOCKETFUNCTION, Watch);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETDATA, this);
    // Each stream is a socket, and the usual soft limit is 1,024.
    if (rlimit files; getrlimit(RLIMIT_NOFILE, &files) == 0) {
      files.rlim_cur = files.rlim_max;
      setrlimit(RLIMIT_NOFILE, &files);
    }
  }

  ~HttpClient() override {
    running_.clear();
    curl_multi_cleanup(multi_);
    curl_slist_free_all(headers_);
    close(epoll_);
  }

  absl::StatusOr<ServedModel> Connect() override {
    const absl::StatusOr<Json> models = Get("/v1/models");
    if (!models.ok() && (options_.model.empty() || absl::IsUnavailable(models.status())))
      return models.status();
    const Json listed = FirstOf(models.value_or(Json()), "data");
    ServedModel model{.name = options_.model};
    if (model.name.empty() && Member(listed, "id").is_string()) model.name = listed["id"];
    // Where llama.cpp reports it, and then where Turnout does.
    Json vocab_size = Member(Member(listed, "meta"), "n_vocab");
    if (vocab_size.is_null()) vocab_size = Member(Get("/tokenizer_info").value_or(Json()), "vocab_size");
    if (vocab_size.is_number_integer()) model.vocab_size = vocab_size;
    request_["model"] = model.name;
    return model;
  }

  void Start(const std::vector<int32_t>& prompt) override {
    std::unique_ptr<Exchange> exchange = NewExchange("/v1/completions");
    request_["prompt"] = prompt;
    exchange->body = request_.dump(-1, ' ', false, Json::error_handler_t::replace);
    exchange->streaming = true;
    CURL* curl = exchange->curl.get();
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, exchange->body.c_str());
    exchange->trace.sent = Clock::now();
    running_[curl] = std::move(exchange);
    curl_multi_add_handle(multi_, curl);
    Act(CURL_SOCKET_TIMEOUT);
  }

  Trace WaitForOne() override {
    int queued = 0;
    const CURLMsg* message = nullptr;
    while ((message = curl_multi_info_read(multi_, &queued)) == nullptr) Poll();
    const std::unique_ptr<Exchange> exchange = std::move(running_.extract(message->easy_handle).mapped());
    exchange->trace.status.Update(exchange->Outcome(message->data.result));
    curl_multi_remove_handle(multi_, exchange->curl.get());
    return std::move(exchange->trace);
  }

 private:
  std::unique_ptr<Exchange> NewExchange(std::string_view path) const {
    auto exchange = std::make_unique<Exchange>();
    exchange->url = absl::StrCat(root_, path);
    CURL* curl = exchange->curl.get();
    curl_easy_setopt(curl, CURLOPT_URL, exchange->url.c_str());
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers_);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, long{options_.timeout_seconds});
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Exchange::Receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange.get());
    if (const char* ca_file = std::getenv("SSL_CERT_FILE")) curl_easy_setopt(curl, CURLOPT_CAINFO, ca_file);
    return exchange;
  }

  absl::StatusOr<Json> Get(std::string_view path) const {
    const std::unique_ptr<Exchange> exchange = NewExchange(path);
    RETURN_IF_ERROR(exchange->Outcome(curl_easy_perform(exchange->curl.get())));
    return Json::parse(exchange->unread, nullptr, /*allow_exceptions=*/false);
  }

  static int Watch(CURL*, curl_socket_t socket, int what, HttpClient* self, void*) {
    epoll_event event{.events = (what & CURL_POLL_IN ? EPOLLIN : 0u) | (what & CURL_POLL_OUT ? EPOLLOUT : 0u),
                      .data = {.fd = socket}};
    epoll_ctl(self->epoll_, EPOLL_CTL_DEL, socket, nullptr);
    if (what != CURL_POLL_REMOVE) epoll_ctl(self->epoll_, EPOLL_CTL_ADD, socket, &event);
    return 0;
  }

  void Act(curl_socket_t socket) {
    int running = 0;
    curl_multi_socket_action(multi_, socket, 0, &running);
  }

  void Poll() {
    long timeout_ms = -1;
    curl_multi_timeout(multi_, &timeout_ms);
    std::array<epoll_event, 256> events;
    const int count =
        epoll_wait(epoll_, events.data(), events.size(), static_cast<int>(std::min(timeout_ms, 1000L)));
    for (int i = 0; i < count; ++i) Act(events[i].data.fd);
    if (count <= 0 || timeout_ms == 0) Act(CURL_SOCKET_TIMEOUT);
  }

  const BenchOptions& options_;
  std::string root_;
  Json request_;
  curl_slist* headers_ = nullptr;
  CURLM* multi_ = curl_multi_init();
  int epoll_ = epoll_create1(EPOLL_CLOEXEC);
  absl::flat_hash_map<CURL*, std::unique_ptr<Exchange>> running_;
};

}  // namespace

std::unique_ptr<Client> NewHttpClient(const BenchOptions& options, const Json& extra_body) {
  return std::make_unique<HttpClient>(options, extra_body);
}

}  // namespace turnout::bench
