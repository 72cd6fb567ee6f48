// hub_probe MODEL [TENSOR_PREFIX]: resolves a model as the environment says, and prints its folder. With a
// prefix, which may be empty, it also fetches the shards of the tensors that have it.
#include <iostream>
#include <string_view>

#include "model/hub.h"

int main(int argc, char** argv) {
  const turnout::HubOptions options = turnout::HubOptions::FromEnvironment();
  const absl::StatusOr<turnout::ModelFiles> files = turnout::ResolveModel(argv[1], options);
  absl::Status status = files.status();
  if (status.ok() && argc > 2) {
    status = FetchWeights(*files, options, [&](std::string_view name) { return name.starts_with(argv[2]); });
  }
  std::cout << (status.ok() ? files->folder.string() : status.ToString());
  return status.ok() ? 0 : 1;
}
