#include "tools/cli/serve.h"

#include <atomic>
#include <csignal>
#include <iostream>
#include <thread>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "model/config.h"
#include "model/hub.h"
#include "server/cluster/served_model.h"
#include "server/engine/host_memory.h"
#include "spdlog/spdlog.h"
#include "tools/cli/device.h"

namespace turnout {
namespace {

// Within the 30 s that Kubernetes waits by default.
constexpr absl::Duration kDrainGrace = absl::Seconds(25);

// Takes SIGTERM and SIGINT for the rest of the process's life. After `StartDeferring`, the first ends `Wait`.
// Before that there is nothing to drain, and after it the user is insisting, so the process exits at once.
class StopSignal {
 public:
  StopSignal() {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    std::thread([signals, state = state_] {
      int number = 0;
      sigwait(&signals, &number);
      if (!state->serving) std::_Exit(0);
      state->received.Notify();
      sigwait(&signals, &number);
      std::_Exit(128 + number);
    }).detach();
  }

  void StartDeferring() { state_->serving = true; }
  void Wait() { state_->received.WaitForNotification(); }

 private:
  struct State {
    std::atomic<bool> serving = false;
    absl::Notification received;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

std::string FormatBytes(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? absl::StrFormat("%.0f MiB", mebibytes)
                          : absl::StrFormat("%.1f GiB", mebibytes / 1024);
}

// Local workers share one device, so the whole model must fit it under any layout.
absl::Status CheckWeightsFit(const ModelSpec& spec, const LayoutOptions& layout) {
  ASSIGN_OR_RETURN(const auto backend, MakeBackend(layout.device, /*threads=*/1));
  const std::optional<int64_t> device_bytes = backend->FreeDeviceBytes();
  const int64_t free_bytes = device_bytes.value_or(AvailableHostBytes());
  // Activations and a first few pages of KV. A GPU's steps grow with its memory, and its driver needs room
  // too.
  const int64_t working_bytes =
      device_bytes ? std::max(int64_t{2} << 30, free_bytes / 16) : int64_t{128} << 20;
  const int64_t needed = WeightBytes(spec, layout.model);
  if (needed + working_bytes <= free_bytes) return absl::OkStatus();
  std::string advice;
  for (const WeightFormat format : {WeightFormat::kInt8, WeightFormat::kInt4}) {
    const int64_t bytes = WeightBytes(spec, {.weights = format});
    const bool fits = bytes + working_bytes <= free_bytes;
    advice = fits ? "they would fit with --weights " : "they do not fit even with --weights ";
    absl::StrAppend(&advice, Name(format), " (", FormatBytes(bytes), ")");
    if (fits) break;
  }
  return absl::ResourceExhaustedError(absl::StrFormat("the weights need %s and %s of memory is free; %s",
                                                      FormatBytes(needed), FormatBytes(free_bytes), advice));
}

std::string DescribeWeights(const ModelSpec& spec, const ModelOptions& options) {
  const MatrixFormats formats = ChooseFormats(spec, options.weights);
  return absl::StrCat(
      FormatBytes(WeightBytes(spec, options)), " of ", options.synthetic_weights ? "synthetic " : "",
      Name(formats.attention),
      formats.experts == formats.attention ? "" : absl::StrCat(" and ", Name(formats.experts)), " weights");
}

void PrintSummary(const ServeOptions& options, const ModelSpec& spec, const ServedModel& model,
                  const TokenBackend& backend, const ApiServer& server) {
  const ModelOptions& formats = options.layout.model;
  std::cout << absl::StrFormat("\nModel    %s (%s, %s)\n", model.name, spec.family,
                               DescribeWeights(spec, formats));
  std::string_view label = "Layout";
  for (const WorkerInfo& worker : backend.Workers()) {
    std::cout << absl::StrFormat(
        "%-8s %s\n", std::exchange(label, ""),
        options.layout.expert_workers == 0
            ? absl::StrCat("one process on ", worker.device)
            : absl::StrCat(worker.id, " on ", worker.device, ", pid ", worker.pid,
                           worker.experts > 0 ? absl::StrCat(", ", worker.experts, " experts") : ""));
  }
  const TokenLimits limits = backend.Limits();
  std::cout << absl::StrFormat("Context  %d tokens; the %s KV cache holds %d\n", limits.context_tokens,
                               Name(formats.kv), limits.kv_tokens)
            << absl::StrFormat("HTTP     http://%s\ngRPC     %s\n\n", server.http_address(),
                               server.grpc_address());

  const bool chat = !model.chat_template.source().empty();
  std::cout
      << absl::StrFormat(
             "curl http://%s/v1/%s -H 'Content-Type: application/json'%s -d '{%s, \"max_tokens\": %d}'\n\n",
             server.http_address(), chat ? "chat/completions" : "completions",
             options.coordinator.api_keys.empty() ? "" : " -H \"Authorization: Bearer $TURNOUT_API_KEY\"",
             chat ? R"("messages": [{"role": "user", "content": "Hello!"}])"
                  : R"("prompt": "Once upon a time")",
             std::min(64, limits.context_tokens / 2))
      << std::flush;
}

}  // namespace

absl::Status Serve(ServeOptions options) {
  StopSignal stop;
  const absl::Time start = absl::Now();
  LayoutOptions& layout = options.layout;
  // Ports are bound first, so that a taken one costs no download or load, and probes get 503 meanwhile.
  std::unique_ptr<TokenBackend> backend;
  const std::unique_ptr<Coordinator> coordinator = Coordinator::Create(options.coordinator);
  ASSIGN_OR_RETURN(const auto server, ApiServer::Start(options.api, *coordinator));

  const std::string address = server->http_address();
  if (options.coordinator.api_keys.empty() && !address.starts_with("127.") && !address.starts_with("[::1]")) {
    spdlog::warn("Anyone who can reach {} may use this server; set TURNOUT_API_KEY to require a key",
                 address);
  }

  const HubOptions hub = HubOptions::FromEnvironment();
  ASSIGN_OR_RETURN(const ModelFiles files, ResolveModel(options.model, hub));
  ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(files.folder));
  RETURN_IF_ERROR(CheckOptions(spec, layout.model));
  RETURN_IF_ERROR(options.remote_workers ? absl::OkStatus() : CheckWeightsFit(spec, layout));
  ASSIGN_OR_RETURN(
      const auto model,
      LoadServedModel(files.folder, options.served_name.empty() ? options.model : options.served_name,
                      /*tokenizer_optional=*/layout.model.synthetic_weights));
  RETURN_IF_ERROR(layout.model.synthetic_weights ? absl::OkStatus() : FetchWeights(files, hub));

  layout.folder = std::filesystem::absolute(files.folder);
  layout.model.sampled_tokens = model->tokenizer.vocab_size();
  if (!options.remote_workers)
    layout.worker_command = {std::filesystem::read_symlink("/proc/self/exe"), "worker"};
  spdlog::info("Loading {}", DescribeWeights(spec, layout.model));
  ASSIGN_OR_RETURN(backend, StartLayout(layout, MakeCheckedBackend));
  stop.StartDeferring();
  coordinator->Serve(model, *backend);
  spdlog::info("Ready after {:.1f} s", absl::ToDoubleSeconds(absl::Now() - start));
  PrintSummary(options, spec, *model, *backend, *server);

  stop.Wait();
  spdlog::info("Stopping: running requests have {} to finish. Signal again to stop now.",
               absl::FormatDuration(kDrainGrace));
  coordinator->Drain(kDrainGrace);
  return absl::OkStatus();
}

}  // namespace turnout
