// The check that the host back ends make of rows that arrive from another worker.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/backend.h"

namespace turnout {

// The rows that the picks make up, if they fit a workspace of this shape.
inline absl::StatusOr<int> CountRoutedRows(const RoutedRows& routed, const WorkspaceShape& shape) {
  if (routed.top_k < 1 || routed.top_k > shape.top_k || routed.picks.size() % routed.top_k != 0 ||
      routed.picks.size() / routed.top_k > shape.max_rows) {
    return absl::InvalidArgumentError(
        absl::StrCat(routed.picks.size(), " picks at ", routed.top_k, " a row do not fit the workspace"));
  }
  return static_cast<int>(routed.picks.size() / routed.top_k);
}

}  // namespace turnout
