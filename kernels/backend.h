// How a forward pass is computed: the interface of the reference, CPU and CUDA back ends.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/batch.h"
#include "kernels/operations.h"

namespace turnout {

struct BackendInfo {
  std::string device;          // For people, such as "NVIDIA H100" or "CPU (AVX3_ZEN4, 2 threads)".
  std::string numerics_class;  // Back ends of one build and class give the same bits.
  Dtype row_dtype =
      Dtype::kBf16;           // Of exported rows; the back end rounds to it even when nothing is exported.
  int step_rows = 0;          // Rows in a step that keep the device busy and streams smooth.
  int step_samples = 0;       // Likewise, samples.
  bool asynchronous = false;  // End returns before the step has run, so planning ahead pays.
};

// Rows on their way to experts.
struct RoutedRows {
  int top_k = 0;
  std::vector<int32_t>
      picks;  // [rows][top_k] experts. On import, indices into the ExpertsOp's matrices, or -1.
  std::vector<std::byte> rows;  // [rows][hidden] in the row dtype.
};

// A step is Begin, Embed, then for each layer Project, Attend, Output, Route, RunExperts and Combine, then
// Sample and End. Operations never allocate or wait for the device, and a failure among them surfaces in
// Finish. One thread at a time uses a back end. A row's result has the same bits whatever else is in the
// batch.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual BackendInfo Info() const = 0;
  // Free bytes on the device, or nothing if the back end lives in host memory.
  virtual std::optional<int64_t> FreeDeviceBytes() const = 0;
  virtual int64_t KvPageBytes(const KvShape& shape) const = 0;

  // Sources are not needed after these return. A shape that the back end cannot run is refused here.
  virtual absl::StatusOr<std::unique_ptr<Matrix>> LoadMatrix(const MatrixSource& source) = 0;
  virtual absl::StatusOr<std::unique_ptr<Vector>> LoadVector(std::span<const float> values) = 0;
  // Host memory is committed as pages are first written.
  virtual absl::StatusOr<std::unique_ptr<KvCache>> CreateKvCache(const KvShape& shape, int pages) = 0;
  virtual absl::StatusOr<std::unique_ptr<Workspace>> CreateWorkspace(const WorkspaceShape& shape) = 0;

  // Starts a step; `batch` must live until End. `repeatable` promises that every such step on this workspace
  // issues the same operations with the same operands, and exports nothing. Returns false if the back end has
  // a recording of them, in which case the caller goes straight to End.
  virtual bool Begin(Workspace& workspace, const Batch& batch, bool repeatable) = 0;
  virtual void Embed(Workspace& workspace, const EmbedOp& op) = 0;
  // The two halves of an AttentionOp; a back end chooses where to divide it.
  virtual void Project(Workspace& workspace, const AttentionOp& op) = 0;
  virtual void Attend(Workspace& workspace, const AttentionOp& op) = 0;
  virtual void Output(Workspace& workspace, const OutputOp& op) = 0;
  virtual void Route(Workspace& workspace, const RouteOp& op) = 0;
  virtual void RunExperts(Workspace& workspace, const ExpertsOp& op) = 0;
  virtual void Combine(Workspace& workspace, const CombineOp& op) = 0;
  virtual void SampleTokens(Workspace& workspace, const SampleOp& op) = 0;
  virtual void End(Workspace& workspace) = 0;
  // Waits for the oldest ended step and returns a result for each sample. At most two may be outstanding.
  virtual absl::StatusOr<std::vector<SampleResult>> Finish(Workspace& workspace) = 0;

  // Experts elsewhere. These wait for the device. In place of RunExperts, the attention side calls
  // ExportRouted and later ImportOutputs. The expert side calls ImportRouted, RunExperts and ExportOutputs,
  // outside any step. Outputs are [rows][top_k][hidden] in the row dtype; those of a pick of -1 are
  // unspecified.
  virtual absl::Status ExportRouted(Workspace& workspace, RoutedRows& routed) = 0;
  virtual absl::Status ImportRouted(Workspace& workspace, const RoutedRows& routed) = 0;
  virtual absl::Status ExportOutputs(Workspace& workspace, std::span<std::byte> outputs) = 0;
  virtual absl::Status ImportOutputs(Workspace& workspace, std::span<const std::byte> outputs) = 0;

  // [samples][tokens] logits of the last step, once it has finished. For checks and evaluation.
  virtual absl::StatusOr<std::vector<float>> ReadLogits(Workspace& workspace) = 0;
};

}  // namespace turnout
