#include "server/cluster/remote_experts.h"

#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace turnout {

RemoteExperts::RemoteExperts(const Model& model, Placement placement, std::vector<ExpertLink*> links)
    : backend_(model.backend()),
      row_bytes_(RowBytes(model)),
      placement_(std::move(placement)),
      links_(std::move(links)),
      awaited_(links_.size()) {}

ExpertBatch RemoteExperts::BatchFor(int worker, int layer) {
  ExpertBatch batch{.layer = layer};
  std::vector<size_t>& awaited = awaited_[worker];
  awaited.clear();
  const size_t top_k = routed_.top_k;
  for (size_t row = 0; row < routed_.picks.size() / top_k; ++row) {
    const size_t awaited_before = awaited.size();
    for (size_t pick = row * top_k; pick < (row + 1) * top_k; ++pick) {
      const int32_t expert = routed_.picks[pick];
      const bool is_there = placement_[layer][expert] == worker;
      batch.picks.push_back(is_there ? expert : -1);
      if (is_there) awaited.push_back(pick);
    }
    if (awaited.size() == awaited_before) {
      batch.picks.resize(batch.picks.size() - top_k);
    } else {
      batch.rows.append(reinterpret_cast<const char*>(&routed_.rows[row * row_bytes_]), row_bytes_);
    }
  }
  return batch;
}

absl::StatusOr<std::unique_ptr<Experts::Ticket>> RemoteExperts::Dispatch(Workspace& workspace, int layer) {
  RETURN_IF_ERROR(backend_.ExportRouted(workspace, routed_));
  for (int worker = 0; worker < links_.size(); ++worker) {
    ExpertBatch batch = BatchFor(worker, layer);
    if (batch.picks.empty()) continue;
    RETURN_IF_ERROR(links_[worker]->Send(std::move(batch)));
  }
  return std::make_unique<Ticket>();
}

absl::Status RemoteExperts::Combine(Workspace& workspace, std::unique_ptr<Ticket>) {
  const size_t output_bytes = routed_.picks.size() * row_bytes_;
  if (outputs_.size() < output_bytes) outputs_.resize(output_bytes);
  for (int worker = 0; worker < links_.size(); ++worker) {
    const std::vector<size_t>& awaited = awaited_[worker];
    if (awaited.empty()) continue;
    ASSIGN_OR_RETURN(const std::string reply, links_[worker]->Receive());
    if (reply.size() != awaited.size() * row_bytes_) {
      return absl::InternalError(absl::StrFormat("expert worker %d returned %d bytes for %d outputs of %d",
                                                 worker, reply.size(), awaited.size(), row_bytes_));
    }
    // Each output goes to its place in routing order, so the layout cannot change the order of the sum.
    for (size_t i = 0; i < awaited.size(); ++i) {
      std::memcpy(&outputs_[awaited[i] * row_bytes_], &reply[i * row_bytes_], row_bytes_);
    }
  }
  return backend_.ImportOutputs(workspace, std::span(outputs_).first(output_bytes));
}

}  // namespace turnout
