// Runs a model on the token ids of standard input, and writes every position's f32 logits to standard output.
//
//   model_probe FOLDER DEVICE WEIGHTS KV
#include <cstdio>
#include <iostream>
#include <iterator>

#include "absl/status/status_macros.h"
#include "tests/model/sequence_runner.h"
#include "tools/cli/device.h"

namespace turnout {
namespace {

absl::Status Probe(const char* folder, const char* device, const char* weights, const char* kv) {
  const std::vector<int32_t> tokens(std::istream_iterator<int32_t>(std::cin), {});
  ModelOptions options = {.context = static_cast<int>(tokens.size())};
  ASSIGN_OR_RETURN(options.weights, ParseWeightFormat(weights));
  ASSIGN_OR_RETURN(options.kv, ParseKvFormat(kv));
  ASSIGN_OR_RETURN(const auto backend, MakeBackend(device, /*threads=*/2));
  ASSIGN_OR_RETURN(const auto model, Model::Load(folder, options, *backend));
  LocalExperts experts(*model);
  ASSIGN_OR_RETURN(const std::vector<float> logits, SequenceLogits(*model, experts, tokens));
  std::fwrite(logits.data(), sizeof(float), logits.size(), stdout);
  return absl::OkStatus();
}

}  // namespace
}  // namespace turnout

int main(int argc, char** argv) {
  const absl::Status status = argc == 5
                                  ? turnout::Probe(argv[1], argv[2], argv[3], argv[4])
                                  : absl::InvalidArgumentError("usage: model_probe FOLDER DEVICE WEIGHTS KV");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
