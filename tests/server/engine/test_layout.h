// Tiny models, and a client that runs requests through any layout of workers, for tests.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/cluster/layout.h"

namespace turnout {

inline constexpr int kTinyVocab = 256;
inline constexpr int kTinyContext = 256;

// A temporary folder, removed with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  void Write(const std::filesystem::path& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

// "gpt_oss" alternates window and full layers; "qwen3_moe" has a dense layer, then a routed one.
class TinyModel {
 public:
  explicit TinyModel(std::string_view family = "gpt_oss");

  LayoutOptions Options() const;

 private:
  TemporaryFolder folder_;
};

absl::StatusOr<std::unique_ptr<Backend>> MakeReference(const std::string& device, int threads);
std::string FreeLoopbackAddress();
// A greedy request with a random prompt. Equal seeds give prompts that start alike.
TokenRequest RandomRequest(int seed, int prompt_tokens, int max_tokens);

// All the events of one request.
struct Transcript {
  std::vector<SampleResult> scores;
  std::vector<SampleResult> output;
  int cached_tokens = 0;
  FinishReason finish = FinishReason::kNone;
  absl::Status error;

  std::vector<int32_t> tokens() const;
};

// Fails the test if events break the contract of TokenBackend.
class TestLayout {
 public:
  // With no `worker_command`, the workers are threads of this process. They still talk over gRPC.
  explicit TestLayout(LayoutOptions options, const BackendFactory& make_backend = MakeReference);
  ~TestLayout();

  TokenBackend& backend() { return *backend_; }
  // Returns the id that it gave the request.
  uint64_t Submit(TokenRequest request);
  void AwaitFirstToken(uint64_t id);
  Transcript Await(uint64_t id);
  Transcript Run(TokenRequest request) { return Await(Submit(std::move(request))); }
  std::vector<Transcript> RunTogether(const std::vector<TokenRequest>& requests);

 private:
  struct Record {
    size_t first_position = 0;
    Transcript transcript;
  };

  void Note(const std::vector<TokenEvent>& events);

  absl::Mutex mutex_;
  std::vector<Record> records_;  // By id.
  std::vector<std::thread> workers_;
  std::unique_ptr<TokenBackend> backend_;
};

}  // namespace turnout
