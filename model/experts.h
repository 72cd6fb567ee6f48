// Where a layer's experts run: the seam between the forward pass and the layout of workers.
#pragma once

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "model/model.h"

namespace turnout {

class Experts {
 public:
  // A dispatch in flight. Destroying it abandons the dispatch.
  class Ticket {
   public:
    virtual ~Ticket() = default;
  };

  virtual ~Experts() = default;

  // True if a dispatch only issues operations on the workspace, so that a back end may record the step.
  virtual bool IsLocal() const = 0;
  // Starts `layer`'s experts on the rows that Backend::Route left in `workspace`. The ticket may be null if
  // there is nothing to wait for.
  virtual absl::StatusOr<std::unique_ptr<Ticket>> Dispatch(Workspace& workspace, int layer) = 0;
  // Waits until the dispatch's outputs are in `workspace`, ready for Backend::Combine.
  virtual absl::Status Combine(Workspace& workspace, std::unique_ptr<Ticket> ticket) = 0;
};

// The experts of a model that holds all of them.
class LocalExperts final : public Experts {
 public:
  explicit LocalExperts(const Model& model) : model_(model) {}

  bool IsLocal() const override { return true; }

  absl::StatusOr<std::unique_ptr<Ticket>> Dispatch(Workspace& workspace, int layer) override {
    model_.backend().RunExperts(workspace, model_.ops().layers[layer].experts);
    return nullptr;
  }

  absl::Status Combine(Workspace&, std::unique_ptr<Ticket>) override { return absl::OkStatus(); }

 private:
  const Model& model_;
};

}  // namespace turnout
