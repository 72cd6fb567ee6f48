// A back end that writes a given script, one step at a time, and a model whose tokens are bytes.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/cluster/served_model.h"
#include "server/engine/token_backend.h"

namespace turnout {

// The tokens after the 256 bytes.
enum ByteModelToken : int32_t { kBos = 256, kEos, kSecondEos, kThink, kEndThink, kByteModelVocab };

// Named "bytes". Its template opens a <think> block if the variable `think` is set.
std::shared_ptr<const ServedModel> ByteModel();
std::vector<int32_t> Bytes(std::string_view text);

// Token t has the logprob -t / 4. The likeliest tokens are 'a', 'b' and so on.
class ScriptedBackend : public TokenBackend {
 public:
  explicit ScriptedBackend(int context_tokens = 64, int max_requests = 8);

  void SetSink(EventSink sink) override;
  void Submit(TokenRequest request) override;
  void Cancel(uint64_t id) override;
  TokenLimits Limits() const override { return limits_; }
  absl::Status Readiness() const override;
  std::vector<WorkerInfo> Workers() const override;

  // What every request generates, over and over.
  void SetScript(std::vector<int32_t> script);
  // From now on, requests end in `error`.
  void Break(absl::Status error);
  // Gives each live request one event, and returns how many there were.
  int Step();
  void StepUntilIdle();

  std::vector<TokenRequest> submitted() const;
  // These wait for that many in all, and return false if they never come.
  bool AwaitSubmitted(size_t count) const;
  bool AwaitCancelled(size_t count) const;

 private:
  struct Progress {
    size_t request;  // In `submitted_`.
    int tokens = 0;
    bool scored = false;
    bool cancelled = false;
  };

  TokenEvent Advance(Progress& progress) const;

  const TokenLimits limits_;
  absl::Mutex sink_mutex_;
  EventSink sink_;
  mutable absl::Mutex mutex_;
  std::vector<int32_t> script_ = {'x'};
  absl::Status error_;
  std::vector<TokenRequest> submitted_;
  std::map<uint64_t, Progress> live_;
  size_t cancelled_ = 0;
};

}  // namespace turnout
