#include "server/cluster/coordinator.h"

#include <openssl/crypto.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "server/cluster/choice_writer.h"
#include "server/cluster/request_rules.h"

namespace turnout {
namespace {

// An admitted request. Its sequences have the ids from `first_id` on, in order of choice index.
struct Call {
  Call(int choices, Inference::Delivery delivery, const ReplyLimits& limits)
      : reply(choices, delivery, limits), choices(choices) {}

  ReplyQueue reply;
  int choices;
  uint64_t first_id = 0;
};

// A choice that the back end has not finished with. Once it is submitted, only the output thread changes it.
struct Sequence {
  std::shared_ptr<Call> call;
  ChoiceWriter writer;
  int counted_prompt_tokens = 0;  // A prompt counts towards usage in its first choice alone.
  int cached_tokens = 0;
  bool ended = false;  // For the caller, that is. The back end may still send events.
};

// Carries events from the back end's thread, which must not wait, to the output thread.
class Inbox {
 public:
  void Push(std::vector<TokenEvent> events) {
    absl::MutexLock lock(mutex_);
    batches_.push_back(std::move(events));
  }

  void Close() {
    absl::MutexLock lock(mutex_);
    closed_ = true;
  }

  // Waits for events. Returns none once closed.
  std::vector<std::vector<TokenEvent>> Take() {
    const auto ready = [this] { return closed_ || !batches_.empty(); };
    absl::MutexLock lock(mutex_, absl::Condition(&ready));
    return std::exchange(batches_, {});
  }

 private:
  absl::Mutex mutex_;
  std::vector<std::vector<TokenEvent>> batches_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

absl::Status ShuttingDown() { return absl::UnavailableError("The server is shutting down"); }

class CoordinatorImpl final : public Coordinator {
 public:
  explicit CoordinatorImpl(CoordinatorOptions options) : options_(std::move(options)) {}
  ~CoordinatorImpl() override { Drain(absl::ZeroDuration()); }

  void Serve(std::shared_ptr<const ServedModel> model, TokenBackend& backend) override {
    model_ = std::move(model);
    limits_ = backend.Limits();
    rules_.emplace(*model_, limits_);
    const v1::Sampling& defaults = rules_->description().default_sampling();
    spdlog::info(
        "Sampling defaults: temperature {}, top_k {}, top_p {}, min_p {}, repetition_penalty {}; EOS ids "
        "[{}]",
        defaults.temperature(), defaults.top_k(), defaults.top_p(), defaults.min_p(),
        defaults.repetition_penalty(), absl::StrJoin(rules_->description().eos_token_ids(), ", "));
    output_thread_ = std::thread([this] { WriteOutput(); });
    backend.SetSink([this](std::vector<TokenEvent> events) { inbox_.Push(std::move(events)); });
    absl::MutexLock lock(mutex_);
    backend_ = &backend;
  }

  void Drain(absl::Duration grace) override {
    std::vector<std::shared_ptr<Call>> unfinished;
    {
      absl::MutexLock lock(mutex_);
      draining_ = true;
      if (backend_ == nullptr) return;
      const auto idle = [this] { return sequences_.empty(); };
      mutex_.AwaitWithTimeout(absl::Condition(&idle), grace);
      for (const auto& [id, sequence] : sequences_) unfinished.push_back(sequence->call);
    }
    for (const std::shared_ptr<Call>& call : unfinished) Abort(*call, ShuttingDown());
    TokenBackend* backend = nullptr;
    {
      absl::MutexLock lock(mutex_);
      std::swap(backend, backend_);
    }
    if (backend == nullptr) return;  // A Drain on another thread got here first.
    backend->SetSink(nullptr);
    inbox_.Close();
    output_thread_.join();
  }

  absl::StatusOr<std::unique_ptr<Generation>> Generate(std::string_view authorization,
                                                       const v1::GenerateRequest& request,
                                                       Delivery delivery) override {
    ASSIGN_OR_RETURN(const int tenant, Open(authorization, request.model()));
    {
      // Under overload, refuse before paying for the tokenizing.
      absl::MutexLock lock(mutex_);
      RETURN_IF_ERROR(CheckRoom(1));
    }
    ASSIGN_OR_RETURN(std::vector<TokenRequest> choices, rules_->Lower(request));
    const int n = choices.size() / request.prompts_size();
    auto call = std::make_shared<Call>(choices.size(), delivery, options_.reply_limits);
    std::vector<std::unique_ptr<Sequence>> sequences;
    for (int index = 0; index < call->choices; ++index) {
      TokenRequest& choice = choices[index];
      choice.cache_key = absl::StrCat(tenant, ":", request.cache_salt());
      sequences.push_back(std::make_unique<Sequence>(Sequence{
          .call = call,
          .writer =
              ChoiceWriter(model_->tokenizer, request, request.prompts(index / n), choice.prompt, index),
          .counted_prompt_tokens = index % n == 0 ? static_cast<int>(choice.prompt.size()) : 0}));
    }

    absl::MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckRoom(call->choices));
    call->first_id = next_id_;
    for (int index = 0; index < call->choices; ++index) {
      choices[index].id = next_id_++;
      sequences_.emplace(choices[index].id, std::move(sequences[index]));
      backend_->Submit(std::move(choices[index]));
    }
    return std::make_unique<Handle>(*this, std::move(call));
  }

  absl::StatusOr<v1::TokenizeResponse> Tokenize(std::string_view authorization,
                                                const v1::TokenizeRequest& request) override {
    RETURN_IF_ERROR(Open(authorization, request.model()).status());
    ASSIGN_OR_RETURN(const std::vector<int32_t> tokens,
                     rules_->Encode(request.prompt(), RequestRules::Length::kAny));
    v1::TokenizeResponse response;
    response.mutable_token_ids()->Assign(tokens.begin(), tokens.end());
    response.set_max_model_len(limits_.context_tokens);
    return response;
  }

  absl::StatusOr<v1::DetokenizeResponse> Detokenize(std::string_view authorization,
                                                    const v1::DetokenizeRequest& request) override {
    RETURN_IF_ERROR(Open(authorization, request.model()).status());
    v1::DetokenizeResponse response;
    ASSIGN_OR_RETURN(*response.mutable_text(), rules_->Decode(request));
    return response;
  }

  absl::StatusOr<v1::Model> GetModel(std::string_view authorization,
                                     const v1::GetModelRequest& request) override {
    RETURN_IF_ERROR(Open(authorization, request.model()).status());
    return rules_->description();
  }

  absl::StatusOr<v1::Cluster> GetCluster(std::string_view authorization,
                                         const v1::GetClusterRequest&) override {
    RETURN_IF_ERROR(Authenticate(authorization));
    v1::Cluster cluster;
    absl::MutexLock lock(mutex_);
    if (backend_ == nullptr) return cluster;
    for (const WorkerInfo& info : backend_->Workers()) {
      v1::Worker& worker = *cluster.add_workers();
      worker.set_id(info.id);
      worker.set_role(info.role);
      worker.set_state(info.state);
      worker.set_pid(info.pid);
      worker.set_address(info.address);
      worker.set_device(info.device);
      worker.set_experts(info.experts);
    }
    return cluster;
  }

  absl::Status Authenticate(std::string_view authorization) const override {
    return FindTenant(authorization).status();
  }

  absl::Status Readiness() const override {
    absl::MutexLock lock(mutex_);
    return CheckRoom(0);
  }

 private:
  class Handle final : public Generation {
   public:
    Handle(CoordinatorImpl& coordinator, std::shared_ptr<Call> call)
        : coordinator_(coordinator), call_(std::move(call)) {}
    ~Handle() override { Cancel(); }

    // Both hold on to the call, because the reader may destroy this handle.
    void Read(Reader reader) override { std::shared_ptr(call_)->reply.Read(std::move(reader)); }
    void Cancel() override {
      coordinator_.Abort(*std::shared_ptr(call_), absl::CancelledError("The request was cancelled"));
    }

   private:
    CoordinatorImpl& coordinator_;
    std::shared_ptr<Call> call_;
  };

  // A tenant is the position of its key, so that the key itself never travels to a worker.
  absl::StatusOr<int> FindTenant(std::string_view authorization) const {
    if (options_.api_keys.empty()) return 0;
    constexpr std::string_view kScheme = "Bearer ";
    if (absl::StartsWithIgnoreCase(authorization, kScheme)) authorization.remove_prefix(kScheme.size());
    const std::string_view given = absl::StripAsciiWhitespace(authorization);
    if (given.empty()) return absl::UnauthenticatedError("Send an API key as `Authorization: Bearer KEY`");
    for (size_t tenant = 0; tenant < options_.api_keys.size(); ++tenant) {
      const std::string& key = options_.api_keys[tenant];
      if (key.size() == given.size() && CRYPTO_memcmp(key.data(), given.data(), key.size()) == 0)
        return tenant;
    }
    return absl::UnauthenticatedError("Incorrect API key");
  }

  absl::Status CheckServing() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (draining_) return ShuttingDown();
    if (backend_ == nullptr) return absl::UnavailableError("The model is still loading");
    return absl::OkStatus();
  }

  absl::Status CheckRoom(int sequences) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    RETURN_IF_ERROR(CheckServing());
    if (const absl::Status ready = backend_->Readiness(); !ready.ok()) {
      return absl::UnavailableError(ready.message());
    }
    if (static_cast<int>(sequences_.size()) + sequences <= limits_.max_requests) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat("The queue is full: ", sequences_.size(), " of ",
                                                     limits_.max_requests,
                                                     " places are taken. Try again later"));
  }

  // The checks that come before any use of the model. Returns the tenant.
  absl::StatusOr<int> Open(std::string_view authorization, std::string_view model) const {
    ASSIGN_OR_RETURN(const int tenant, FindTenant(authorization));
    absl::MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckServing());
    RETURN_IF_ERROR(rules_->CheckModelName(model));
    return tenant;
  }

  void CancelSequences(uint64_t first_id, int count) {
    absl::MutexLock lock(mutex_);
    if (backend_ == nullptr) return;
    for (uint64_t id = first_id; id < first_id + count; ++id) {
      if (sequences_.contains(id)) backend_->Cancel(id);
    }
  }

  void Abort(Call& call, absl::Status error) {
    call.reply.Fail(std::move(error));
    CancelSequences(call.first_id, call.choices);
  }

  // The output thread's loop.
  void WriteOutput() {
    for (auto batches = inbox_.Take(); !batches.empty(); batches = inbox_.Take()) {
      const absl::Time now = absl::Now();
      for (std::vector<TokenEvent>& batch : batches) {
        for (TokenEvent& event : batch) Dispatch(std::move(event), now);
      }
    }
  }

  void Dispatch(TokenEvent event, absl::Time now) {
    // A last event frees its place before the caller hears of it, so that the caller's next request finds
    // room.
    std::unique_ptr<Sequence> finished;
    Sequence* sequence = nullptr;
    {
      absl::MutexLock lock(mutex_);
      const auto found = sequences_.find(event.id);
      if (found == sequences_.end()) return;
      sequence = found->second.get();
      if (event.finish != FinishReason::kNone) {
        finished = std::move(found->second);
        sequences_.erase(found);
      }
    }
    if (!sequence->ended) Write(*sequence, std::move(event), now);
  }

  void Write(Sequence& sequence, TokenEvent event, absl::Time now) {
    Call& call = *sequence.call;
    const uint64_t id = event.id;
    if (event.finish == FinishReason::kError) {
      Abort(call, std::move(event.error));
      return;
    }
    sequence.cached_tokens = std::max(sequence.cached_tokens, event.cached_tokens);
    std::optional<v1::Choice> piece = sequence.writer.Add(std::move(event));
    if (!piece) return;
    v1::Usage usage;
    if (piece->finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
      sequence.ended = true;
      CancelSequences(id, 1);  // After a stop string, the back end is still at work.
      usage.set_prompt_tokens(sequence.counted_prompt_tokens);
      usage.set_cached_tokens(std::min(sequence.cached_tokens, sequence.counted_prompt_tokens));
      usage.set_completion_tokens(sequence.writer.generated_tokens());
    }
    if (!call.reply.Add(*std::move(piece), usage, now)) {
      sequence.ended = true;
      CancelSequences(call.first_id, call.choices);
    }
  }

  const CoordinatorOptions options_;
  // Set by Serve before `backend_` is, and constant from then on.
  std::shared_ptr<const ServedModel> model_;
  TokenLimits limits_;
  std::optional<RequestRules> rules_;

  Inbox inbox_;
  std::thread output_thread_;

  mutable absl::Mutex mutex_;
  TokenBackend* backend_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t next_id_ ABSL_GUARDED_BY(mutex_) = 1;
  absl::flat_hash_map<uint64_t, std::unique_ptr<Sequence>> sequences_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Coordinator> Coordinator::Create(CoordinatorOptions options) {
  return std::make_unique<CoordinatorImpl>(std::move(options));
}

}  // namespace turnout
