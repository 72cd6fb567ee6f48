// Compares a back end's sampling with the host sampler's, on the back end's own logits.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "tools/check/check.h"
#include "tools/check/test_layer.h"

namespace turnout {

absl::StatusOr<std::vector<CheckResult>> CheckSampler(TestLayer& layer, const CheckCase& tested);

}  // namespace turnout
