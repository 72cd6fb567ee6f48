// The supported model families, as data: what sets each apart in its config.json and its tensor names.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/operations.h"

namespace turnout {

enum class ExpertStorage {
  kSeparate,     // Matrices of its own for each expert; "{}" in a name stands for its number.
  kFused,        // [expert][gate, up][width][hidden] and [expert][hidden][width].
  kInterleaved,  // Gate and up alternate. Transposed, unless in MXFP4. Biases end in "_bias".
};

// Names follow "model.layers.N.". Those of a linear layer lack the ending ".weight" or ".bias".
struct FfnNames {
  ExpertStorage storage = ExpertStorage::kSeparate;
  std::string_view router;  // A linear layer.
  // Linear layers under kSeparate; otherwise whole names, with `gate` holding `up` too.
  std::string_view gate;
  std::string_view up;
  std::string_view down;
};

// Which layers use the sliding window, if there is one and `layer_types` is absent.
enum class WindowedLayers { kAll, kEven, kFromMaxWindowLayers };

struct Family {
  std::string_view name;
  // A JSON object of the keys that the family has beyond the common ones, and of its defaults.
  std::string_view settings;
  QkNorm qk_norm = QkNorm::kNone;
  bool sinks = false;
  WindowedLayers windowed_layers = WindowedLayers::kAll;
  bool ffn_bias = false;
  Activation activation = Activation::kSwiGlu;
  std::vector<FfnNames> expert_layouts;  // Those that checkpoints use. Empty if the family is dense.
};

// A JSON object of the keys that every family has, with their usual defaults.
std::string_view CommonSettings();
FfnNames DenseFfnNames();

absl::StatusOr<Family> FindFamily(std::string_view model_type);

}  // namespace turnout
