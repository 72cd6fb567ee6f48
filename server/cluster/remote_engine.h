// The coordinator's TokenBackend for an attention worker and expert workers in other processes.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/cluster/layout.h"

namespace turnout {

// StartLayout, for a layout with expert workers. While any worker is dead or silent, every request ends with
// UNAVAILABLE and the result is not ready.
absl::StatusOr<std::unique_ptr<TokenBackend>> StartRemoteEngine(const LayoutOptions& options);

}  // namespace turnout
