// A model's weights before a back end packs them: views of a checkpoint, or of random numbers.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"
#include "model/options.h"
#include "model/safetensors.h"
#include "model/tensor_map.h"

namespace turnout {

class WeightSource {
 public:
  // Checks that the checkpoint has the model's tensors and no others. Of a sharded one it reads the index
  // alone.
  static absl::StatusOr<WeightSource> Open(const std::filesystem::path& folder, const ModelSpec& spec,
                                           bool synthetic);

  const TensorMap& map() const { return map_; }
  // Those of the parts that `options` holds.
  std::vector<const TensorRef*> Held(const ModelSpec& spec, const ModelOptions& options) const;

  // Checks the tensor's type and shape.
  absl::StatusOr<TensorView> View(const TensorRef& ref);
  absl::Status AppendValues(const TensorRef& ref, std::vector<float>& values);
  absl::StatusOr<bool> StoredAlike(const TensorRef& a, const TensorRef& b);
  void ReleasePages();

 private:
  absl::Status CheckNames(const std::vector<const TensorRef*>& refs) const;
  absl::StatusOr<const StoredTensor*> Find(const std::string& name, const std::vector<int64_t>& shape);

  std::unique_ptr<Checkpoint> checkpoint_;  // Null for synthetic weights.
  TensorMap map_;
};

// Tells FetchWeights which tensors loading with `options` reads. The folder need hold no weights yet.
absl::StatusOr<std::function<bool(std::string_view name)>> WantedTensors(const std::filesystem::path& folder,
                                                                         const ModelOptions& options);

}  // namespace turnout
