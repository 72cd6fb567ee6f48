// The token-level seam between the coordinator and an attention worker: requests go in, events come out.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kernels/batch.h"

namespace turnout {

struct SamplingSettings {
  float temperature = 1;
  int top_k = 0;  // 0 is off.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;  // Counts the prompt and the output.
  float presence_penalty = 0;    // This and the next count the output alone.
  float frequency_penalty = 0;
  std::vector<std::pair<int32_t, float>> logit_bias;  // (token, bias); repeats add up.
  uint64_t seed = 0;                                  // The caller draws one if the user gave none.
  int choice = 0;
};

// One sequence. The `n` choices of a call are `n` requests, which share their prompt's pages.
struct TokenRequest {
  uint64_t id = 0;  // Chosen by the caller, and never used twice.
  std::vector<int32_t> prompt;
  std::vector<int32_t> generated;  // Output of an earlier attempt. It counts against the limits.
  SamplingSettings sampling;
  int max_tokens = 0;                // May be 0. Output also ends where the context is full.
  int min_tokens = 0;                // Until the output is this long, `stop_tokens` are banned.
  std::vector<int32_t> stop_tokens;  // The end-of-sequence tokens too, unless they are to be ignored.
  int top_logprobs = 0;              // Alternatives for each token, at most kMaxTopLogprobs.
  bool prompt_logprobs = false;
  std::string cache_key;  // Requests share cached pages only if this is equal.
};

enum class FinishReason { kNone, kStop, kLength, kError };

// What one step did for one request. The last event of a request, and no other, has a finish reason.
struct TokenEvent {
  uint64_t id = 0;
  // Scores of the next prompt tokens, starting from the second. All arrive before or with the first token.
  std::vector<SampleResult> prompt_logprobs;
  std::optional<SampleResult> token;  // A stop token is delivered too, along with kStop.
  int position = 0;                   // Of `token`, counted from the start of the prompt.
  int cached_tokens = 0;              // Prompt tokens that the prefix cache supplied.
  FinishReason finish = FinishReason::kNone;
  absl::Status error;  // Set with kError.
};

// Called on one thread at a time, which the next step may be waiting for: it must not block. It may call
// Submit and Cancel.
using EventSink = std::function<void(std::vector<TokenEvent>)>;

// Fixed once a back end is ready.
struct TokenLimits {
  int context_tokens = 0;  // Prompt plus output. A prompt may fill it only if `max_tokens` is 0.
  int64_t kv_tokens = 0;
  int vocab_tokens = 0;  // Valid ids are below this.
  int max_requests = 0;  // Running plus queued. More are refused with RESOURCE_EXHAUSTED.
};

struct WorkerInfo {
  std::string id;     // Such as "attention-0" or "expert-1".
  std::string role;   // "attention" or "expert".
  std::string state;  // "ready", "unresponsive" or "dead".
  int64_t pid = 0;
  std::string address;  // Empty for a worker inside this process.
  std::string device;
  int experts = 0;  // The (layer, expert) pairs that it holds.
};

// Every method may be called from any thread, and none waits for a step. The sink is not called once the
// destructor has returned.
class TokenBackend {
 public:
  virtual ~TokenBackend() = default;

  // Call before the first Submit. Waits for any call of the previous sink to return, so that passing nullptr
  // detaches it; a sink must not call this.
  virtual void SetSink(EventSink sink) = 0;
  // Ends in exactly one event with a finish reason, never delivered from inside this call. A request that is
  // invalid (INVALID_ARGUMENT), finds the queue full (RESOURCE_EXHAUSTED) or needs a dead worker
  // (UNAVAILABLE) ends in kError.
  virtual void Submit(TokenRequest request) = 0;
  // Ends the request with kError and CANCELLED, unless it has ended already. Tokens may still come before
  // that.
  virtual void Cancel(uint64_t id) = 0;

  virtual TokenLimits Limits() const = 0;
  // OK if requests can be served, and otherwise why not.
  virtual absl::Status Readiness() const = 0;
  virtual std::vector<WorkerInfo> Workers() const = 0;
};

}  // namespace turnout
