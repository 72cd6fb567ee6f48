// Converts between the engine's types and the messages of the worker protocol.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "model/options.h"
#include "scheduler/placement.h"
#include "server/engine/engine_options.h"
#include "server/engine/token_backend.h"
#include "turnout/worker.pb.h"

namespace turnout {

worker::Error ToWire(const absl::Status& status);
absl::Status FromWire(const worker::Error& error);

// Which parts of the model to hold is not sent: it follows from the role and the placement.
worker::ModelSettings ToWire(const ModelOptions& options);
ModelOptions FromWire(const worker::ModelSettings& settings);

worker::EngineSettings ToWire(const EngineOptions& options);
EngineOptions FromWire(const worker::EngineSettings& settings);

worker::Limits ToWire(const TokenLimits& limits);
TokenLimits FromWire(const worker::Limits& limits);

worker::Request ToWire(const TokenRequest& request);
TokenRequest FromWire(const worker::Request& request);

worker::Events ToWire(const std::vector<TokenEvent>& events);
std::vector<TokenEvent> FromWire(const worker::Events& events);

void SetPlacement(const Placement& placement, worker::Assignment& assignment);
Placement GetPlacement(const worker::Assignment& assignment);

}  // namespace turnout
