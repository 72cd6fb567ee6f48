#include "tools/bench/bench.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "tools/bench/client.h"

namespace turnout {
namespace {

using bench::Client;
using bench::Clock;
using bench::Trace;
using Report = nlohmann::ordered_json;

constexpr int kFormatVersion = 1;
constexpr int kDefaultVocabSize = 10'000;

absl::StatusOr<std::unique_ptr<Client>> NewClient(const BenchOptions& options) {
  if (std::min({options.streams, options.prompt_tokens, options.output_tokens, options.timeout_seconds}) <
      1) {
    return absl::InvalidArgumentError(
        "the streams, prompt tokens, output tokens and timeout must be at least 1");
  }
  if (std::min({options.requests, options.warmup, options.top_k, options.vocab_size}) < 0) {
    return absl::InvalidArgumentError(
        "the requests, warm-up, top-k and vocabulary size must not be negative");
  }
  const auto extra_body = nlohmann::json::parse(options.extra_body.empty() ? "{}" : options.extra_body,
                                                nullptr, /*allow_exceptions=*/false);
  if (!extra_body.is_object()) return absl::InvalidArgumentError("--extra-body must be a JSON object");
  const std::string& url = options.url;
  if (url.starts_with("http://") || url.starts_with("https://"))
    return bench::NewHttpClient(options, extra_body);
  if (url.starts_with("grpc://") || url.starts_with("grpcs://"))
    return bench::NewGrpcClient(options, extra_body);
  return absl::InvalidArgumentError("--url must start with http://, https://, grpc:// or grpcs://");
}

// A closed loop: whenever a request ends, the next one starts.
class Load {
 public:
  Load(Client& client, const BenchOptions& options, int vocab_size)
      : client_(client),
        options_(options),
        random_(options.seed.value_or(std::random_device()())),
        token_(0, vocab_size - 1) {}

  std::vector<Trace> Run(int requests) {
    std::vector<Trace> traces;
    std::vector<int32_t> prompt(options_.prompt_tokens);
    for (int started = 0; std::ssize(traces) < requests;) {
      for (; started < requests && started - std::ssize(traces) < options_.streams; ++started) {
        for (int32_t& id : prompt) id = token_(random_);
        client_.Start(prompt);
      }
      Trace& trace = traces.emplace_back(client_.WaitForOne());
      if (trace.pieces.empty()) trace.status.Update(absl::DataLossError("a stream had no output"));
      if (trace.output_tokens == 0) trace.output_tokens = std::ssize(trace.pieces);
    }
    return traces;
  }

 private:
  Client& client_;
  const BenchOptions& options_;
  std::mt19937_64 random_;
  std::uniform_int_distribution<int32_t> token_;
};

double Milliseconds(Clock::duration duration) {
  return std::chrono::duration<double, std::milli>(duration).count();
}

// Percentiles are by nearest rank, so each is a value that was seen.
Report Distribution(std::vector<double> values) {
  if (values.empty()) return nullptr;
  std::ranges::sort(values);
  const auto percentile = [&](size_t percent) { return values[(values.size() * percent + 99) / 100 - 1]; };
  return {{"median", percentile(50)}, {"p99", percentile(99)}, {"max", values.back()}};
}

Report Summarize(const BenchOptions& options, const std::string& model, const std::vector<Trace>& traces,
                 double seconds) {
  int64_t output_tokens = 0;
  int short_requests = 0;
  std::vector<double> first_ms, gap_ms, request_ms;
  for (const Trace& trace : traces) {
    if (!trace.status.ok()) continue;
    output_tokens += trace.output_tokens;
    short_requests += trace.output_tokens < options.output_tokens;
    first_ms.push_back(Milliseconds(trace.pieces.front() - trace.sent));
    request_ms.push_back(Milliseconds(trace.pieces.back() - trace.sent));
    for (size_t i = 1; i < trace.pieces.size(); ++i)
      gap_ms.push_back(Milliseconds(trace.pieces[i] - trace.pieces[i - 1]));
  }
  const int64_t prompt_tokens = std::ssize(first_ms) * options.prompt_tokens;
  return {{"format_version", kFormatVersion},
          {"url", options.url},
          {"model", model},
          {"streams", options.streams},
          {"requests", traces.size()},
          {"failed_requests", traces.size() - first_ms.size()},
          {"short_requests", short_requests},
          {"seconds", seconds},
          {"prompt_tokens", prompt_tokens},
          {"output_tokens", output_tokens},
          {"prompt_tokens_per_second", prompt_tokens / seconds},
          {"output_tokens_per_second", output_tokens / seconds},
          {"time_to_first_token_ms", Distribution(std::move(first_ms))},
          {"time_between_tokens_ms", Distribution(std::move(gap_ms))},
          {"request_ms", Distribution(std::move(request_ms))}};
}

void PrintTable(const Report& report, std::ostream& out) {
  const auto number = [&](const std::string& key) { return report.at(key).get<double>(); };
  out << absl::StreamFormat("%s at %s\n", report.at("model").get<std::string>(),
                            report.at("url").get<std::string>())
      << absl::StreamFormat("Streams %.0f, requests %.0f (%.0f failed, %.0f ended short), %.2f s\n",
                            number("streams"), number("requests"), number("failed_requests"),
                            number("short_requests"), number("seconds"))
      << absl::StreamFormat("\n%-20s %10s %10s\n", "Throughput", "tokens", "tokens/s");
  for (const std::string kind : {"prompt", "output"}) {
    out << absl::StreamFormat("  %-18s %10.0f %10.1f\n", kind, number(kind + "_tokens"),
                              number(kind + "_tokens_per_second"));
  }
  out << absl::StreamFormat("\n%-20s %10s %10s %10s\n", "Latency (ms)", "median", "p99", "max");
  for (const auto& [label, key] : {std::pair("to first token", "time_to_first_token_ms"),
                                   {"between tokens", "time_between_tokens_ms"},
                                   {"whole request", "request_ms"}}) {
    if (report.at(key).is_null()) continue;
    out << absl::StreamFormat("  %-18s", label);
    for (const Report& value : report.at(key)) out << absl::StreamFormat(" %10.2f", value.get<double>());
    out << '\n';
  }
}

absl::Status FirstError(const std::vector<Trace>& traces) {
  absl::Status status;
  for (const Trace& trace : traces) status.Update(trace.status);
  return status;
}

}  // namespace

absl::Status RunBench(const BenchOptions& options, std::ostream& out) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Client> client, NewClient(options));
  ASSIGN_OR_RETURN(const bench::ServedModel model, client->Connect());
  const int served_vocab_size = model.vocab_size > 0 ? model.vocab_size : kDefaultVocabSize;
  Load load(*client, options, options.vocab_size > 0 ? options.vocab_size : served_vocab_size);
  RETURN_IF_ERROR(FirstError(load.Run(options.warmup)));

  const Clock::time_point start = Clock::now();
  const std::vector<Trace> traces = load.Run(options.requests > 0 ? options.requests : options.streams);
  const Report report = Summarize(options, model.name, traces, Milliseconds(Clock::now() - start) / 1000);
  if (options.json) {
    out << report.dump(2, ' ', false, Report::error_handler_t::replace) << '\n';
  } else {
    PrintTable(report, out);
  }
  return FirstError(traces);
}

}  // namespace turnout
