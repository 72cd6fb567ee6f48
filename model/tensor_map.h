// Where each of a model's weights lies in its checkpoint, and what stands in for it under synthetic weights.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/tensor.h"
#include "model/spec.h"

namespace turnout {

// A matrix within a stored tensor, or a vector, which is one row. It is absent if the name is empty.
struct TensorRef {
  std::string name;
  std::vector<int64_t> shape;  // Of the whole tensor, in weights.
  int64_t offset = 0;          // In weights.
  TensorView view;             // Its size and strides, and its deviation as a synthetic weight.
  bool mxfp4 = false;          // Stored as NAME_blocks and NAME_scales.
  float synthetic_mean = 0;    // Vectors only.

  std::vector<std::string> StoredNames() const;
};

struct LinearRef {
  TensorRef weight;
  TensorRef bias;
};

struct ExpertRefs {
  LinearRef gate;
  LinearRef up;
  LinearRef down;
};

struct LayerRefs {
  TensorRef attention_norm;
  LinearRef q;
  LinearRef k;
  LinearRef v;
  TensorRef q_norm;
  TensorRef k_norm;
  TensorRef sinks;
  LinearRef output;
  TensorRef ffn_norm;
  LinearRef router;
  std::vector<ExpertRefs> experts;
};

struct TensorMap {
  TensorRef embedding;
  std::vector<LayerRefs> layers;
  TensorRef final_norm;
  TensorRef head;  // Absent if the head is tied and the checkpoint has one copy.

  std::vector<const TensorRef*> AttentionSide() const;
  std::vector<const TensorRef*> Expert(int layer, int expert) const;
};

// `has` tells which tensors the checkpoint holds, and so which of the family's layouts it uses.
absl::StatusOr<TensorMap> MapTensors(const ModelSpec& spec, absl::FunctionRef<bool(const std::string&)> has);

}  // namespace turnout
