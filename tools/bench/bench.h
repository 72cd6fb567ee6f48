// The load test behind `turnout bench`.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>

#include "absl/status/status.h"

namespace turnout {

// Each field is the flag of the same name.
struct BenchOptions {
  // http:// or https:// for an OpenAI-compatible server (its root, /v1 or /v1/completions), or
  // grpc://HOST:PORT or grpcs://HOST:PORT for Turnout's gRPC service.
  std::string url = "http://127.0.0.1:8000";
  std::string model;  // Empty for the first model that the server lists.
  std::string api_key;
  int streams = 1;   // Requests in flight at once.
  int requests = 0;  // In all; 0 means one for each stream.
  int warmup = 1;    // Requests sent first and not counted.
  int prompt_tokens = 512;
  int output_tokens = 128;
  double temperature = 1.0;
  int top_k = 40;  // 0 leaves it out of the request.
  // Prompts draw ids below this. 0 asks the server for its vocabulary size, and takes 10,000 if it does not
  // say.
  int vocab_size = 0;
  std::optional<uint64_t>
      seed;                   // For the prompts. Unset, each run has new ones and so misses the prefix cache.
  std::string extra_body;     // A JSON object, merged into each request.
  int timeout_seconds = 600;  // For each request.
  bool json = false;          // Print JSON instead of a table.
};

// Prints the report to `out`. If any request failed, it then returns the first such error.
absl::Status RunBench(const BenchOptions& options, std::ostream& out);

}  // namespace turnout
