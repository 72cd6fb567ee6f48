// `turnout serve`: finds a model, brings up its workers and serves until told to stop.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/api/api_server.h"
#include "server/cluster/coordinator.h"
#include "server/cluster/layout.h"

namespace turnout {

struct ServeOptions {
  std::string model = "ibm-granite/granite-3.1-1b-a400m-instruct";  // A folder or a Hugging Face name.
  std::string served_name;                                          // Empty is `model`.
  bool remote_workers = false;
  ApiOptions api;
  CoordinatorOptions coordinator;
  LayoutOptions layout;  // Its folder and worker command are filled in.
};

// Returns after SIGTERM or SIGINT, once running requests have finished. Call it before starting any thread.
absl::Status Serve(ServeOptions options);

}  // namespace turnout
