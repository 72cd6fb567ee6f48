// The expert side of expert parallelism: runs batches of rows through the experts that this worker holds.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/cluster/expert_link.h"

namespace turnout {

class ExpertRunner {
 public:
  // `model` must outlive the runner.
  static absl::StatusOr<std::unique_ptr<ExpertRunner>> Create(const Model& model);

  // Returns what ExpertLink::Receive describes. A batch may have any number of rows. Calls take turns.
  absl::StatusOr<std::string> Run(const ExpertBatch& batch);

 private:
  ExpertRunner(const Model& model, int max_rows, std::unique_ptr<Workspace> workspace);

  absl::Status Validate(const ExpertBatch& batch) const;

  const Model& model_;
  size_t row_bytes_;
  size_t max_rows_;
  absl::Mutex mutex_;
  std::unique_ptr<Workspace> workspace_ ABSL_GUARDED_BY(mutex_);
  RoutedRows routed_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::byte> outputs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace turnout
