// The attention side of expert parallelism: scatters routed rows to the expert workers and gathers their
// outputs.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "model/experts.h"
#include "scheduler/placement.h"
#include "server/cluster/expert_link.h"

namespace turnout {

// Carries one dispatch at a time. After an error, replies may be left unread, so it must not be used again.
class RemoteExperts final : public Experts {
 public:
  // `links` is indexed by the workers of `placement`. They and `model` must outlive this.
  RemoteExperts(const Model& model, Placement placement, std::vector<ExpertLink*> links);

  bool IsLocal() const override { return false; }
  absl::StatusOr<std::unique_ptr<Ticket>> Dispatch(Workspace& workspace, int layer) override;
  absl::Status Combine(Workspace& workspace, std::unique_ptr<Ticket> ticket) override;

 private:
  ExpertBatch BatchFor(int worker, int layer);

  Backend& backend_;
  size_t row_bytes_;
  Placement placement_;
  std::vector<ExpertLink*> links_;
  RoutedRows routed_;
  std::vector<std::vector<size_t>> awaited_;  // [worker] the indices of the picks that it was sent.
  std::vector<std::byte> outputs_;
};

}  // namespace turnout
