// How rows reach an expert worker and their outputs come back, whatever the transport.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "model/model.h"

namespace turnout {

// The rows of one layer that need one worker. Each is here once, however many of its experts that worker
// holds.
struct ExpertBatch {
  int layer = 0;
  std::vector<int32_t> picks;  // [rows][top_k] experts, with -1 for those that are elsewhere.
  std::string rows;            // [rows][hidden] in the back end's row dtype.
};

// The size of one row, and of one expert's output for it.
inline size_t RowBytes(const Model& model) {
  return size_t{model.backend().Info().row_dtype == Dtype::kF32 ? 4U : 2U} * model.spec().hidden;
}

class ExpertLink {
 public:
  virtual ~ExpertLink() = default;

  // Does not wait for the experts to run. Once a call has failed, all later ones fail.
  virtual absl::Status Send(ExpertBatch batch) = 0;
  // The reply to the oldest unanswered batch: an output for each pick that is not -1, in order.
  virtual absl::StatusOr<std::string> Receive() = 0;
  // Makes any call under way fail. Unlike the others, it may be called from any thread.
  virtual void Abort() = 0;
};

}  // namespace turnout
