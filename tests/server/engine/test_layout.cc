#include "tests/server/engine/test_layout.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <random>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "gtest/gtest.h"
#include "kernels/reference/reference_backend.h"

namespace turnout {

TemporaryFolder::TemporaryFolder() {
  std::string name = testing::TempDir() + "turnout-XXXXXX";
  CHECK(mkdtemp(name.data()) != nullptr);
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() { std::filesystem::remove_all(path_); }

void TemporaryFolder::Write(const std::filesystem::path& name, std::string_view contents) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name) << contents;
}

TinyModel::TinyModel(std::string_view family) {
  const std::string_view particulars = family == "gpt_oss"
                                           ? R"("sliding_window": 40)"
                                           : R"("moe_intermediate_size": 64, "mlp_only_layers": [0])";
  folder_.Write("config.json", absl::StrFormat(R"({"model_type": "%s", "vocab_size": %d, "hidden_size": 128,
      "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
      "head_dim": 64, "num_local_experts": 8, "num_experts_per_tok": 3, %s})",
                                               family, kTinyVocab, particulars));
}

LayoutOptions TinyModel::Options() const {
  return {.folder = folder_.path(),
          .model = {.context = kTinyContext, .synthetic_weights = true},
          .engine = {.kv_tokens = 4096, .step_rows = 256, .step_samples = 32},
          .threads = 1};
}

absl::StatusOr<std::unique_ptr<Backend>> MakeReference(const std::string&, int) {
  return MakeReferenceBackend();
}

std::string FreeLoopbackAddress() {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  CHECK_EQ(bind(probe, reinterpret_cast<sockaddr*>(&address), size), 0);
  CHECK_EQ(getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size), 0);
  close(probe);
  return absl::StrCat("127.0.0.1:", ntohs(address.sin_port));
}

TokenRequest RandomRequest(int seed, int prompt_tokens, int max_tokens) {
  TokenRequest request{.sampling = {.temperature = 0}, .max_tokens = max_tokens};
  std::mt19937 random(seed);
  for (int i = 0; i < prompt_tokens; ++i)
    request.prompt.push_back(static_cast<int32_t>(random() % kTinyVocab));
  return request;
}

std::vector<int32_t> Transcript::tokens() const {
  std::vector<int32_t> tokens;
  tokens.reserve(output.size());
  for (const SampleResult& result : output) tokens.push_back(result.chosen.token);
  return tokens;
}

TestLayout::TestLayout(LayoutOptions options, const BackendFactory& make_backend) {
  if (options.expert_workers > 0 && options.worker_command.empty()) {
    options.listen = FreeLoopbackAddress();
    for (int i = 0; i <= options.expert_workers; ++i) {
      workers_.emplace_back([options, make_backend] {
        EXPECT_EQ(RunWorker({.join = options.listen, .secret = options.secret}, make_backend),
                  absl::OkStatus());
      });
    }
  }
  auto backend = StartLayout(options, make_backend);
  CHECK_OK(backend.status());
  backend_ = *std::move(backend);
  backend_->SetSink([this](const std::vector<TokenEvent>& events) { Note(events); });
}

TestLayout::~TestLayout() {
  backend_.reset();
  for (std::thread& worker : workers_) worker.join();
  for (const Record& record : records_) EXPECT_NE(record.transcript.finish, FinishReason::kNone);
}

void TestLayout::Note(const std::vector<TokenEvent>& events) {
  absl::MutexLock lock(mutex_);
  for (const TokenEvent& event : events) {
    auto& [first_position, transcript] = records_.at(event.id);
    EXPECT_EQ(transcript.finish, FinishReason::kNone) << "an event came after the last";
    EXPECT_EQ(event.finish == FinishReason::kError, !event.error.ok());
    EXPECT_TRUE(event.prompt_logprobs.empty() || transcript.output.empty());
    transcript.scores.insert(transcript.scores.end(), event.prompt_logprobs.begin(),
                             event.prompt_logprobs.end());
    if (event.token) {
      EXPECT_EQ(event.position, first_position + transcript.output.size());
      transcript.output.push_back(*event.token);
    }
    transcript.cached_tokens = event.cached_tokens;
    transcript.finish = event.finish;
    transcript.error = event.error;
  }
}

uint64_t TestLayout::Submit(TokenRequest request) {
  absl::MutexLock lock(mutex_);
  request.id = records_.size();
  records_.push_back({.first_position = request.prompt.size() + request.generated.size()});
  backend_->Submit(std::move(request));
  return records_.size() - 1;
}

void TestLayout::AwaitFirstToken(uint64_t id) {
  const auto has_token = [&] { return !records_[id].transcript.output.empty(); };
  const absl::MutexLock lock(mutex_, absl::Condition(&has_token));
}

Transcript TestLayout::Await(uint64_t id) {
  const auto has_ended = [&] { return records_[id].transcript.finish != FinishReason::kNone; };
  const absl::MutexLock lock(mutex_, absl::Condition(&has_ended));
  return records_[id].transcript;
}

std::vector<Transcript> TestLayout::RunTogether(const std::vector<TokenRequest>& requests) {
  std::vector<uint64_t> ids;
  ids.reserve(requests.size());
  for (const TokenRequest& request : requests) ids.push_back(Submit(request));
  std::vector<Transcript> transcripts;
  transcripts.reserve(ids.size());
  for (const uint64_t id : ids) transcripts.push_back(Await(id));
  return transcripts;
}

}  // namespace turnout
