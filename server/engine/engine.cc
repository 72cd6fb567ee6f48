#include "server/engine/engine.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "scheduler/kv_budget.h"
#include "server/engine/host_memory.h"
#include "spdlog/spdlog.h"

namespace turnout {
namespace {

constexpr int64_t kDeviceReserveBytes = int64_t{1536} << 20;  // For graphs and the driver.

absl::StatusOr<int64_t> KvBudgetBytes(const Model& model, const StepLimits& step,
                                      const EngineOptions& options) {
  Backend& backend = model.backend();
  if (!backend.FreeDeviceBytes()) return AvailableHostBytes() / (options.kv_tokens > 0 ? 1 : 2);
  // The forward pass makes its workspace after the caches, so one like it stands in while we measure.
  ASSIGN_OR_RETURN(const auto stand_in, backend.CreateWorkspace(model.WorkspaceShapeFor(step)));
  return *backend.FreeDeviceBytes() - kDeviceReserveBytes;
}

absl::StatusOr<KvLayout> SizeKvCache(const Model& model, const StepLimits& step,
                                     const EngineOptions& options) {
  KvDemand demand{.page_tokens = kPageTokens,
                  .context_tokens = model.options().context,
                  .step_rows = step.rows,
                  .max_running = step.sequences,
                  .kv_tokens = options.kv_tokens};
  const std::vector<int64_t> page_bytes =
      KvPageBytesByKind(model.spec(), model.options().kv, model.backend());
  for (size_t kind = 0; kind < page_bytes.size(); ++kind) {
    demand.kinds.push_back({.window = model.spec().windows[kind], .page_bytes = page_bytes[kind]});
  }
  ASSIGN_OR_RETURN(demand.budget_bytes, KvBudgetBytes(model, step, options));
  ASSIGN_OR_RETURN(KvLayout layout, PlanKvLayout(demand));
  if (layout.context_tokens < demand.context_tokens) {
    spdlog::warn("The context shrinks from {} to {} tokens, which is what the KV cache holds",
                 demand.context_tokens, layout.context_tokens);
  }
  return layout;
}

}  // namespace

int LoadedModel::CountExperts() const {
  int count = 0;
  for (int layer = 0; layer < model->spec().layers.size(); ++layer) {
    count += static_cast<int>(HeldExperts(model->spec(), model->options(), layer).size());
  }
  return count;
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(LoadedModel loaded, const EngineOptions& options,
                                                       std::unique_ptr<Experts> experts) {
  if (options.kv_tokens < 0)
    return absl::InvalidArgumentError("the number of KV tokens must not be negative");
  if (experts == nullptr) experts = std::make_unique<LocalExperts>(*loaded.model);
  std::unique_ptr<Engine> engine(new Engine(std::move(loaded), std::move(experts)));
  RETURN_IF_ERROR(engine->Start(options));
  return engine;
}

Engine::Engine(LoadedModel loaded, std::unique_ptr<Experts> experts)
    : loaded_(std::move(loaded)), experts_(std::move(experts)) {}

absl::Status Engine::Start(const EngineOptions& options) {
  const Model& model = *loaded_.model;
  const BackendInfo backend = loaded_.backend->Info();
  StepLimits step;
  step.rows = options.step_rows > 0 ? options.step_rows : backend.step_rows;
  step.samples = std::min(step.rows, options.step_samples > 0 ? options.step_samples : backend.step_samples);
  step.sequences = step.samples;

  ASSIGN_OR_RETURN(const KvLayout kv, SizeKvCache(model, step, options));
  std::vector<int> pages(kv.kinds.size());
  std::ranges::transform(kv.kinds, pages.begin(), &KvKind::pages);
  ASSIGN_OR_RETURN(caches_, model.CreateKvCaches(pages));
  ASSIGN_OR_RETURN(pass_, ForwardPass::Create(model, caches_, *experts_, step));

  limits_ = {.context_tokens = kv.context_tokens,
             .kv_tokens = kv.kv_tokens,
             .vocab_tokens = model.options().sampled_tokens,
             .max_requests = options.max_requests};
  info_ = {.id = "attention-0",
           .role = "attention",
           .pid = getpid(),
           .device = backend.device,
           .experts = loaded_.CountExperts()};
  const SchedulerOptions scheduling{.page_tokens = kPageTokens,
                                    .kinds = kv.kinds,
                                    .context_tokens = kv.context_tokens,
                                    .step_rows = step.rows,
                                    .step_samples = step.samples,
                                    .max_running = step.sequences,
                                    .max_requests = options.max_requests};
  // A pass with remote experts waits for the device at every layer, so a step ahead would only delay tokens.
  const bool plan_ahead = options.plan_ahead.value_or(backend.asynchronous && experts_->IsLocal());
  runner_ = std::make_unique<StepRunner>(*pass_, scheduling, limits_, plan_ahead);
  thread_ = std::thread(&Engine::Run, this);
  return absl::OkStatus();
}

Engine::~Engine() {
  {
    absl::MutexLock lock(mutex_);
    inbox_.stop = true;
  }
  if (thread_.joinable()) thread_.join();
}

void Engine::Submit(TokenRequest request) {
  absl::MutexLock lock(mutex_);
  inbox_.requests.push_back(std::move(request));
}

void Engine::Cancel(uint64_t id) {
  absl::MutexLock lock(mutex_);
  inbox_.cancellations.push_back(id);
}

absl::Status Engine::Readiness() const {
  absl::MutexLock lock(mutex_);
  return readiness_;
}

std::vector<WorkerInfo> Engine::Workers() const {
  WorkerInfo info = info_;
  info.state = Readiness().ok() ? "ready" : "dead";
  return {std::move(info)};
}

Engine::Inbox Engine::TakeInbox(bool wait) {
  absl::MutexLock lock(mutex_);
  if (wait) mutex_.Await(absl::Condition(&inbox_, &Inbox::HasMail));
  return std::exchange(inbox_, {.stop = inbox_.stop});
}

void Engine::Run() {
  const absl::Status outcome = Serve();
  const absl::Status reason =
      absl::UnavailableError(outcome.ok() ? "the server is shutting down"
                                          : absl::StrCat("the engine has stopped: ", outcome.message()));
  if (!outcome.ok()) spdlog::error("{}", reason.message());
  {
    absl::MutexLock lock(mutex_);
    readiness_ = reason;
  }
  runner_->EndAll(reason);
  sink_.Deliver(runner_->TakeEvents());
  for (Inbox inbox; !inbox.stop;) {
    inbox = TakeInbox(/*wait=*/true);
    std::vector<TokenEvent> refusals;
    refusals.reserve(inbox.requests.size());
    for (const TokenRequest& request : inbox.requests) refusals.push_back(ErrorEvent(request.id, reason));
    sink_.Deliver(std::move(refusals));
  }
}

absl::Status Engine::Serve() {
  while (true) {
    Inbox inbox = TakeInbox(/*wait=*/runner_->idle());
    for (TokenRequest& request : inbox.requests) runner_->Add(std::move(request));
    for (const uint64_t id : inbox.cancellations) runner_->Cancel(id);
    if (inbox.stop) return absl::OkStatus();
    sink_.Deliver(runner_->TakeEvents());  // Refusals need not wait for the step.
    RETURN_IF_ERROR(runner_->Advance());
    preemptions_ = runner_->preemptions();
    sink_.Deliver(runner_->TakeEvents());
  }
}

}  // namespace turnout
