// A model's weights on a back end, as the operands of its operations.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "model/options.h"
#include "model/spec.h"

namespace turnout {

struct LayerOps {
  AttentionOp attention;  // Its cache is unset: the forward pass supplies it.
  OutputOp output;
  RouteOp route;
  ExpertsOp experts;  // Its matrices are null if none is held.
  CombineOp combine;
};

struct ModelOps {
  EmbedOp embed;
  std::vector<LayerOps> layers;
  SampleOp sample;
  std::vector<std::unique_ptr<Resource>> resources;  // What the operations point to.
};

// [layer] its pages.
using KvCaches = std::vector<std::unique_ptr<KvCache>>;

// The most that one step holds.
struct StepLimits {
  int rows = 0;
  int sequences = 0;
  int samples = 0;
};

class Model {
 public:
  // Loads the parts that `options` names, opening only the shards that hold them. `backend` must outlive the
  // model.
  static absl::StatusOr<std::unique_ptr<Model>> Load(const std::filesystem::path& folder,
                                                     const ModelOptions& options, Backend& backend);

  const ModelSpec& spec() const { return spec_; }
  // As given, but with `context` and `sampled_tokens` filled in.
  const ModelOptions& options() const { return options_; }
  Backend& backend() const { return backend_; }
  const ModelOps& ops() const { return ops_; }

  // [expert] its index in the matrices of `layer`'s ExpertsOp, or -1 if it is not held.
  std::span<const int> ExpertSlots(int layer) const { return expert_slots_[layer]; }

  WorkspaceShape WorkspaceShapeFor(const StepLimits& limits) const;
  absl::StatusOr<KvCaches> CreateKvCaches(std::span<const int> pages_by_kind) const;

 private:
  Model(ModelSpec spec, ModelOptions options, Backend& backend, ModelOps ops);

  ModelSpec spec_;
  ModelOptions options_;
  Backend& backend_;
  ModelOps ops_;
  std::vector<std::vector<int>> expert_slots_;
};

}  // namespace turnout
