#include "tests/server/cluster/scripted_backend.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace turnout {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(60);

SampleResult Score(int32_t token, int top) {
  const auto score = [](int32_t id) { return TokenLogprob{id, static_cast<float>(id) / -4}; };
  SampleResult result{.chosen = score(token)};
  for (int rank = 0; rank < top; ++rank) result.top.push_back(score('a' + rank));
  return result;
}

}  // namespace

std::shared_ptr<const ServedModel> ByteModel() {
  const auto folder = std::filesystem::temp_directory_path() / absl::StrCat("turnout-byte-model-", getpid());
  std::filesystem::create_directory(folder);
  std::string vocab;
  for (int byte = 0; byte < 256; ++byte) {
    absl::StrAppendFormat(&vocab, R"(%s"<0x%02X>":%d)", byte == 0 ? "" : ",", byte, byte);
  }
  std::ofstream(folder / "tokenizer.json") << R"({
    "model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {)"
                                           << vocab << R"(}},
    "added_tokens": [
      {"id": 256, "content": "<s>", "special": true}, {"id": 257, "content": "</s>", "special": true},
      {"id": 258, "content": "<end>"}, {"id": 259, "content": "<think>"}, {"id": 260, "content": "</think>"}],
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [256]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "decoder": {"type": "ByteFallback"}})";
  std::ofstream(folder / "tokenizer_config.json") << R"({"bos_token": "<s>", "eos_token": "</s>"})";
  std::ofstream(folder / "chat_template.jinja")
      << "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
         "{% if think %}<think>\n{% endif %}";
  std::ofstream(folder / "config.json") << "{}";
  std::ofstream(folder / "generation_config.json")
      << R"({"eos_token_id": 258, "do_sample": true, "top_k": 7})";
  auto model = LoadServedModel(folder, "bytes", /*tokenizer_optional=*/false);
  std::filesystem::remove_all(folder);
  CHECK_OK(model);
  return *std::move(model);
}

std::vector<int32_t> Bytes(std::string_view text) {
  std::vector<int32_t> tokens;
  for (const unsigned char byte : text) tokens.push_back(byte);
  return tokens;
}

ScriptedBackend::ScriptedBackend(int context_tokens, int max_requests)
    : limits_{
          .context_tokens = context_tokens, .vocab_tokens = kByteModelVocab, .max_requests = max_requests} {}

void ScriptedBackend::SetSink(EventSink sink) {
  absl::MutexLock lock(sink_mutex_);
  sink_ = std::move(sink);
}

void ScriptedBackend::Submit(TokenRequest request) {
  absl::MutexLock lock(mutex_);
  CHECK(live_.emplace(request.id, Progress{.request = submitted_.size()}).second);
  submitted_.push_back(std::move(request));
}

void ScriptedBackend::Cancel(uint64_t id) {
  absl::MutexLock lock(mutex_);
  const auto found = live_.find(id);
  if (found != live_.end() && !std::exchange(found->second.cancelled, true)) ++cancelled_;
}

absl::Status ScriptedBackend::Readiness() const {
  absl::MutexLock lock(mutex_);
  return error_;
}

std::vector<WorkerInfo> ScriptedBackend::Workers() const {
  return {{.id = "attention-0", .role = "attention", .state = "ready", .pid = getpid()}};
}

void ScriptedBackend::SetScript(std::vector<int32_t> script) {
  absl::MutexLock lock(mutex_);
  script_ = std::move(script);
}

void ScriptedBackend::Break(absl::Status error) {
  absl::MutexLock lock(mutex_);
  error_ = std::move(error);
}

TokenEvent ScriptedBackend::Advance(Progress& progress) const {
  const TokenRequest& request = submitted_[progress.request];
  TokenEvent event{.id = request.id, .cached_tokens = static_cast<int>(request.prompt.size() / 2)};
  event.error = progress.cancelled ? absl::CancelledError() : error_;
  if (!event.error.ok()) {
    event.finish = FinishReason::kError;
  } else if (request.prompt_logprobs && !std::exchange(progress.scored, true)) {
    for (size_t i = 1; i < request.prompt.size(); ++i) {
      event.prompt_logprobs.push_back(Score(request.prompt[i], request.top_logprobs));
    }
  } else if (request.max_tokens == 0) {
    event.finish = FinishReason::kLength;
  } else {
    const int32_t token = script_[progress.tokens % script_.size()];
    event.token = Score(token, request.top_logprobs);
    event.position = request.prompt.size() + progress.tokens++;
    if (progress.tokens == request.max_tokens) event.finish = FinishReason::kLength;
    if (absl::c_linear_search(request.stop_tokens, token)) event.finish = FinishReason::kStop;
  }
  return event;
}

int ScriptedBackend::Step() {
  std::vector<TokenEvent> events;
  {
    absl::MutexLock lock(mutex_);
    for (auto live = live_.begin(); live != live_.end();) {
      events.push_back(Advance(live->second));
      live = events.back().finish == FinishReason::kNone ? std::next(live) : live_.erase(live);
    }
  }
  const int count = events.size();
  absl::MutexLock lock(sink_mutex_);
  if (sink_ && count > 0) sink_(std::move(events));
  return count;
}

void ScriptedBackend::StepUntilIdle() {
  while (Step() > 0) {
  }
}

std::vector<TokenRequest> ScriptedBackend::submitted() const {
  absl::MutexLock lock(mutex_);
  return submitted_;
}

bool ScriptedBackend::AwaitSubmitted(size_t count) const {
  const auto reached = [&] { return submitted_.size() >= count; };
  absl::MutexLock lock(mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&reached), kPatience);
}

bool ScriptedBackend::AwaitCancelled(size_t count) const {
  const auto reached = [&] { return cancelled_ >= count; };
  absl::MutexLock lock(mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&reached), kPatience);
}

}  // namespace turnout
