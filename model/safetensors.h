// A folder's safetensors files, mapped into memory and validated.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace turnout {

inline constexpr std::string_view kSafetensorsIndex = "model.safetensors.index.json";

struct StoredTensor {
  std::string dtype;  // As the format spells it, such as "BF16".
  std::vector<int64_t> shape;
  std::span<const uint8_t> bytes;
};

// The tensors that the index assigns to shards or, with no index, those of model.safetensors. Other files
// and stray copies of a tensor are ignored.
class Checkpoint {
 public:
  static absl::StatusOr<std::unique_ptr<Checkpoint>> Open(const std::filesystem::path& folder);
  ~Checkpoint();

  bool Has(const std::string& name) const { return shard_names_.contains(name); }
  std::vector<std::string> Names() const;
  const std::map<std::string, std::string>& shard_names() const { return shard_names_; }
  // Opens the tensor's shard if need be. The tensor lives as long as the checkpoint.
  absl::StatusOr<const StoredTensor*> Find(const std::string& name);
  // Takes the pages read so far out of this process's resident memory. Tensors stay valid.
  void ReleasePages();

 private:
  class Shard;
  explicit Checkpoint(std::filesystem::path folder);

  absl::StatusOr<const Shard*> OpenShard(const std::string& name);

  std::filesystem::path folder_;
  std::map<std::string, std::string> shard_names_;  // By tensor.
  std::map<std::string, std::unique_ptr<Shard>> shards_;
};

}  // namespace turnout
