// The turnout program: its commands and their flags.
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <memory>

#include "CLI/CLI.hpp"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"
#include "tools/bench/bench.h"
#include "tools/check/check.h"
#include "tools/cli/chat.h"
#include "tools/cli/device.h"
#include "tools/cli/serve.h"

namespace turnout {
namespace {

// Runs a command once its flags have been parsed.
using Action = std::function<absl::Status()>;

constexpr int kMaxThreads = 1024;
constexpr char kDevices[] = "auto, cpu, cuda, cuda:N or reference";

std::string ClusterSecret() {
  const char* secret = std::getenv(kClusterSecretVariable);
  return secret != nullptr ? secret : "";
}

// Each use of the flag adds one value.
CLI::Option* Repeatable(CLI::Option* option) {
  return option->take_all()->allow_extra_args(false)->default_str("");
}

template <typename Keys>
CLI::Option* AddApiKey(CLI::App& command, Keys& keys, const std::string& help) {
  return command.add_option("--api-key", keys, help)->type_name("KEY")->envname("TURNOUT_API_KEY");
}

// An unset shell variable must not pass for a key, and a header carries only such characters. This is not a
// CLI11 validator, since a variable that fails one is dropped in silence, which would leave the server open.
absl::Status CheckApiKey(const std::string& key) {
  if (!key.empty() && std::ranges::all_of(key, absl::ascii_isgraph)) return absl::OkStatus();
  return absl::InvalidArgumentError("an API key must be one or more visible ASCII characters");
}

Action AddServe(CLI::App& command) {
  struct Flags : ServeOptions {
    std::string weights = "auto";
    std::string kv = "auto";
    std::string cluster_listen = "127.0.0.1:50052";
  };
  const auto flags = std::make_shared<Flags>();
  LayoutOptions& layout = flags->layout;
  command.add_option("model", flags->model, "A folder, or a Hugging Face name: OWNER/NAME[@REVISION]");
  command.add_option("--host", flags->api.host, "The address to listen on");
  command.add_option("--port", flags->api.http_port, "The HTTP port; 0 takes a free one")
      ->check(CLI::Range(0, 65535));
  command.add_option("--grpc-port", flags->api.grpc_port, "The gRPC port; 0 takes a free one")
      ->check(CLI::Range(0, 65535));
  command.add_option("--served-model-name", flags->served_name,
                     "The model's name in the APIs, if not as given");
  Repeatable(AddApiKey(command, flags->coordinator.api_keys, "A key that clients must send; repeatable"));
  Repeatable(command.add_option("--cors-origin", flags->api.cors_origins,
                                "A web origin that may call the HTTP API, or *; repeatable"));
  command
      .add_option("--idle-timeout-seconds", flags->api.idle_timeout_seconds,
                  "How long an idle HTTP connection stays open")
      ->check(CLI::Range(1, 86400));
  command.add_option("--device", layout.device, kDevices);
  command.add_option("--threads", layout.threads, "CPU threads for each worker; 0 shares out the cores")
      ->check(CLI::Range(0, kMaxThreads));
  command.add_option("--weights", flags->weights, "auto (as stored), bf16, int8 or int4");
  command.add_option("--kv", flags->kv, "The KV cache's format: auto (bf16), bf16 or int8");
  command
      .add_option("--max-model-len", layout.model.context,
                  "The context in tokens; 0 is the model's, or what fits")
      ->check(CLI::Range(0, kMaxPositions));
  command
      .add_option("--kv-tokens", layout.engine.kv_tokens,
                  "Tokens in the KV cache; 0 sizes it from free memory")
      ->check(CLI::Range(0, 1 << 30));
  command
      .add_option("--capacity-factor", layout.model.capacity_factor,
                  "An expert's rows in a round, as a multiple of an even share; no token is dropped")
      ->check(CLI::Range(0.01, 1000.0));
  command.add_flag("--synthetic-weights", layout.model.synthetic_weights,
                   "Random weights from config.json alone, for benchmarks");
  CLI::Option* experts = command
                             .add_option("--expert-workers", layout.expert_workers,
                                         "Processes that hold the experts; 0 runs everything in one")
                             ->check(CLI::Range(0, 256));
  CLI::Option* remote = command
                            .add_flag("--remote-workers", flags->remote_workers,
                                      "Start no workers, and wait for `turnout worker` to join")
                            ->needs(experts);
  command.add_option("--cluster-listen", flags->cluster_listen, "Where remote workers join")->needs(remote);
  return [flags]() -> absl::Status {
    ASSIGN_OR_RETURN(flags->layout.model.weights, ParseWeightFormat(flags->weights));
    ASSIGN_OR_RETURN(flags->layout.model.kv, ParseKvFormat(flags->kv));
    for (const std::string& key : flags->coordinator.api_keys) RETURN_IF_ERROR(CheckApiKey(key));
    if (flags->remote_workers) {
      if (flags->layout.expert_workers == 0)
        return absl::InvalidArgumentError("--remote-workers needs --expert-workers of 1 or more");
      flags->layout.listen = flags->cluster_listen;
      flags->layout.secret = ClusterSecret();
    }
    return Serve(*flags);
  };
}

Action AddWorker(CLI::App& command) {
  const auto flags = std::make_shared<WorkerOptions>(WorkerOptions{.secret = ClusterSecret()});
  command.add_option("--join", flags->join, "The coordinator's HOST:PORT")->required();
  command.add_option("--role", flags->role, "attention or expert; by default, any vacancy");
  command.add_option("--device", flags->device, absl::StrCat(kDevices, "; by default, the coordinator's"));
  command.add_option("--threads", flags->threads, "CPU threads; 0 is the coordinator's setting")
      ->check(CLI::Range(0, kMaxThreads));
  command.add_option("--model", flags->folder, "The model's folder here, if not at the coordinator's path")
      ->default_str("");
  command.add_option("--advertise", flags->advertise, "The HOST:PORT at which other workers reach this one");
  return [flags] { return RunWorker(*flags, MakeCheckedBackend); };
}

Action AddChat(CLI::App& command) {
  const auto flags = std::make_shared<ChatOptions>();
  command.add_option("--target", flags->target, "The server's gRPC HOST:PORT");
  AddApiKey(command, flags->api_key, "The server's key");
  command.add_option("--system", flags->system, "A system message");
  command.add_option("--temperature", flags->temperature, "By default, the model's");
  command.add_option("--max-tokens", flags->max_tokens, "The longest answer");
  return [flags]() -> absl::Status {
    RETURN_IF_ERROR(flags->api_key.empty() ? absl::OkStatus() : CheckApiKey(flags->api_key));
    return Chat(*flags);
  };
}

Action AddBench(CLI::App& command) {
  const auto flags = std::make_shared<BenchOptions>();
  command.add_option("--url", flags->url,
                     "An OpenAI-compatible server's http(s):// URL, or grpc(s)://HOST:PORT");
  command.add_option("--model", flags->model, "By default, the first that the server lists");
  AddApiKey(command, flags->api_key, "The server's key");
  command.add_option("--streams", flags->streams, "Requests in flight at once");
  command.add_option("--requests", flags->requests, "Requests in all; 0 is one for each stream");
  command.add_option("--warmup", flags->warmup, "Requests sent first and not counted");
  command.add_option("--prompt-tokens", flags->prompt_tokens, "Random tokens in each prompt");
  command.add_option("--output-tokens", flags->output_tokens, "Tokens in each answer");
  command.add_option("--temperature", flags->temperature, "The sampling temperature");
  command.add_option("--top-k", flags->top_k, "0 leaves it out of the request");
  command.add_option("--vocab-size", flags->vocab_size, "Prompts draw ids below this; 0 asks the server");
  command.add_option("--seed", flags->seed,
                     "For the prompts; by default, new ones that miss the prefix cache");
  command.add_option("--extra-body", flags->extra_body, "A JSON object to merge into each request");
  command.add_option("--timeout-seconds", flags->timeout_seconds, "For each request");
  command.add_flag("--json", flags->json, "Print JSON instead of a table");
  return [flags] { return RunBench(*flags, std::cout); };
}

Action AddCheck(CLI::App& command) {
  const auto device = std::make_shared<std::string>("auto");
  command.add_option("--device", *device, kDevices);
  return [device]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto backend, MakeBackend(*device, /*threads=*/0));
    std::cout << "Checking " << backend->Info().device << " against the reference\n";
    RETURN_IF_ERROR(CheckBackend(*backend, CheckSize::kFull, &std::cout));
    std::cout << "Every check passed.\n";
    return absl::OkStatus();
  };
}

int Main(int argc, char** argv) {
  CLI::App app("Turnout serves Mixture-of-Experts language models over gRPC and the OpenAI HTTP API.",
               "turnout");
  app.set_version_flag("--version", "turnout " TURNOUT_VERSION);
  app.option_defaults()->always_capture_default()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.require_subcommand(0, 1);
  Action action;
  const auto add = [&](const char* name, const char* summary, Action (*add_flags)(CLI::App&)) {
    CLI::App& command = *app.add_subcommand(name, summary);
    command.callback([&action, own = add_flags(command)] { action = own; });
  };
  add("serve", "Serve a model", AddServe);
  add("chat", "Talk to a running server", AddChat);
  add("bench", "Measure a server's throughput and latency", AddBench);
  add("check", "Compare every operation on a device with the reference", AddCheck);
  add("worker", "Join a server as an attention or expert worker", AddWorker);

  constexpr int kUsageError = 2;
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (!action) {
    std::cerr << app.help();
    return kUsageError;
  }

  spdlog::set_default_logger(spdlog::stderr_color_mt("turnout"));
  spdlog::set_pattern("%Y-%m-%d %T.%e %^%l%$ %v");
  const absl::Status status = action();
  if (!status.ok()) std::cerr << "error: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace turnout

int main(int argc, char** argv) { return turnout::Main(argc, argv); }
