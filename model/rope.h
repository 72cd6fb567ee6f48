// Rotary position embeddings: their frequencies under each kind of scaling, and the table of angles.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "model/spec.h"

namespace turnout {

class Settings;

// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`. Raises `max_positions` to what YaRN
// scaling reaches.
absl::StatusOr<RopeSpec> ReadRopeSpec(Settings& config, int head_dim, int& max_positions);

// In the layout of AttentionOp::rope.
std::vector<float> RopeTable(const RopeSpec& rope, int positions);

}  // namespace turnout
