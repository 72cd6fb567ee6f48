// Compares a back end with the reference, and with itself under other batchings: what `turnout check` runs.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/backend.h"

namespace turnout {

// A one-layer model with random weights, and the sequences to run through it.
struct CheckCase {
  std::string name;
  WeightFormat weights = WeightFormat::kBf16;
  KvFormat kv = KvFormat::kBf16;
  int hidden = 128;
  HeadShape heads = {2, 1, 64};
  int rotary_dim = 64;
  QkNorm qk_norm = QkNorm::kNone;
  float clip = 0;
  int window = 0;
  bool biases = false;  // Everywhere, with attention sinks and the clamped activation.
  int experts = 8;      // 0 is a dense FFN.
  int top_k = 2;
  int width = 64;
  RouterScore score = RouterScore::kSoftmax;
  bool renormalize = true;
  int vocab = 200;
  std::vector<int> lengths = {70, 5, 3};  // At least 3 each.
  int sampler_trials = 0;
};

enum class CheckSize {
  kShort,  // Takes well under a second; `serve` runs it on a GPU.
  kSmall,  // Every operation, format and head size, at sizes that the emulator runs quickly.
  kFull,   // Those, and sizes that fill a GPU.
};

std::vector<CheckCase> CheckCases(CheckSize size);

// A measured error and the most that passes. Zero asks for equality.
struct CheckResult {
  std::string name;
  double error = 0;
  double limit = 0;

  bool passed() const { return error <= limit; }
};

absl::StatusOr<std::vector<CheckResult>> RunCheck(Backend& backend, const CheckCase& tested);

// Runs the cases, and fails with the first comparison that does. Prints each result to `report`, if given.
absl::Status CheckBackend(Backend& backend, CheckSize size, std::ostream* report);

}  // namespace turnout
