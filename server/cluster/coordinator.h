// The coordinator: checks and admits requests, turns them into tokens for a back end, and its tokens into
// text.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/cluster/inference.h"
#include "server/cluster/reply_queue.h"
#include "server/cluster/served_model.h"
#include "server/engine/token_backend.h"

namespace turnout {

struct CoordinatorOptions {
  std::vector<std::string> api_keys;  // With none, anyone may call.
  ReplyLimits reply_limits;
};

// In order of use: construct, start an ApiServer, load the model, Serve, Drain. After Drain the back end may
// be destroyed. The ApiServer goes before the coordinator.
class Coordinator : public Inference {
 public:
  static std::unique_ptr<Coordinator> Create(CoordinatorOptions options);

  // Until this is called, requests get UNAVAILABLE. Call it once, and set no other sink on `backend`.
  virtual void Serve(std::shared_ptr<const ServedModel> model, TokenBackend& backend) = 0;
  // Refuses new requests, waits up to `grace` for the others, fails those that remain with UNAVAILABLE, and
  // lets go of the back end. The destructor does this with no grace.
  virtual void Drain(absl::Duration grace) = 0;
};

}  // namespace turnout
