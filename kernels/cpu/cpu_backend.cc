#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/experts.h"
#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/workspace.h"
#include "kernels/routed_rows.h"
#include "kernels/sampler.h"

namespace turnout {
namespace cpu {
namespace {

constexpr int kMaxThreads = 1024;

CpuWorkspace& Cast(Workspace& workspace) { return static_cast<CpuWorkspace&>(workspace); }

absl::Status CheckSize(size_t bytes, size_t rows, int width) {
  if (bytes == rows * width * sizeof(uint16_t)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(bytes, " bytes are not ", rows, " bf16 rows of ", width));
}

absl::Status CopyOut(const RowBuffer<uint16_t>& from, int rows, int width, std::span<std::byte> to) {
  RETURN_IF_ERROR(CheckSize(to.size(), rows, width));
  const size_t row_bytes = width * sizeof(uint16_t);
  for (int row = 0; row < rows; ++row) std::memcpy(&to[row * row_bytes], from[row], row_bytes);
  return absl::OkStatus();
}

absl::Status CopyIn(std::span<const std::byte> from, int rows, int width, RowBuffer<uint16_t>& to) {
  RETURN_IF_ERROR(CheckSize(from.size(), rows, width));
  const size_t row_bytes = width * sizeof(uint16_t);
  for (int row = 0; row < rows; ++row) std::memcpy(to[row], &from[row * row_bytes], row_bytes);
  return absl::OkStatus();
}

// Every operation runs when it is called.
class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : executor_(threads), samplers_(threads) {}

  BackendInfo Info() const override {
    const char* instructions = executor_.row_kernels().InstructionSet();
    const int threads = static_cast<int>(samplers_.size());
    return {
        .device = absl::StrCat("CPU (", instructions, ", ", threads, threads == 1 ? " thread)" : " threads)"),
        .numerics_class = absl::StrCat("cpu-", instructions, "-", Sampler::Target()),
        .row_dtype = Dtype::kBf16,
        .step_rows = 256,
        .step_samples = 128};
  }

  std::optional<int64_t> FreeDeviceBytes() const override { return std::nullopt; }

  int64_t KvPageBytes(const KvShape& shape) const override { return cpu::KvPageBytes(shape); }

  absl::StatusOr<std::unique_ptr<Matrix>> LoadMatrix(const MatrixSource& source) override {
    return PackedMatrix::Pack(source, arena_, executor_.pool());
  }

  absl::StatusOr<std::unique_ptr<Vector>> LoadVector(std::span<const float> values) override {
    auto vector = std::make_unique<HostVector>();
    vector->values.assign(values.begin(), values.end());
    return vector;
  }

  absl::StatusOr<std::unique_ptr<KvCache>> CreateKvCache(const KvShape& shape, int pages) override {
    return cpu::CreateKvCache(shape, pages);
  }

  absl::StatusOr<std::unique_ptr<Workspace>> CreateWorkspace(const WorkspaceShape& shape) override {
    return CpuWorkspace::Create(shape, executor_);
  }

  bool Begin(Workspace& workspace, const Batch& batch, bool /*repeatable*/) override {
    CpuWorkspace& w = Cast(workspace);
    CHECK_LE(batch.tokens.size(), w.shape.max_rows);
    CHECK_LE(batch.samples.size(), w.shape.max_samples);
    w.batch = &batch;
    w.rows = static_cast<int>(batch.tokens.size());
    std::iota(w.place_of_row.begin(), w.place_of_row.begin() + w.rows, 0);
    for (const SequenceSlice& sequence : batch.sequences) {
      CHECK_LE(sequence.first_row + sequence.rows, w.rows);
      CHECK_LE(sequence.first_position + sequence.rows, w.shape.max_positions);
      std::fill_n(w.sequence_of_row.begin() + sequence.first_row, sequence.rows, &sequence);
    }
    return true;
  }

  void Embed(Workspace& workspace, const EmbedOp& op) override {
    CpuWorkspace& w = Cast(workspace);
    const PackedMatrix& table = Packed(op.table);
    executor_.ForEachRow(w.rows, [&](int row, int /*thread*/) {
      int32_t token = w.batch->tokens[row];
      if (token < 0) token = w.sampled.at(PendingSample(token)).chosen.token;
      CHECK_LT(token, table.outputs());
      const std::span<float> residual = w.residual.First(row, w.shape.hidden);
      table.Unpack(token, residual);
      for (float& value : residual) value *= op.scale;
      w.NormalizeResidual(op.next_norm, row);
    });
  }

  void Project(Workspace& workspace, const AttentionOp& op) override { cpu::Project(Cast(workspace), op); }

  void Attend(Workspace& workspace, const AttentionOp& op) override { cpu::Attend(Cast(workspace), op); }

  void Output(Workspace& workspace, const OutputOp& op) override {
    CpuWorkspace& w = Cast(workspace);
    w.Linear(
        Packed(op.projection), op.bias, w.rows, [&](int row) { return w.attended[row]; },
        [&](const StripRow& product) {
          w.kernels.AddScaled(product.values, op.scale, w.residual[product.operand] + product.first_column);
        });
  }

  void Route(Workspace& workspace, const RouteOp& op) override { cpu::Route(Cast(workspace), op); }

  void RunExperts(Workspace& workspace, const ExpertsOp& op) override {
    cpu::RunExperts(Cast(workspace), op);
  }

  void Combine(Workspace& workspace, const CombineOp& op) override { cpu::Combine(Cast(workspace), op); }

  void SampleTokens(Workspace& workspace, const SampleOp& op) override {
    CpuWorkspace& w = Cast(workspace);
    const std::vector<Sample>& samples = w.batch->samples;
    const int count = static_cast<int>(samples.size());
    w.Linear(
        Packed(op.head), nullptr, count,
        [&](int sample) { return w.normed[w.place_of_row[samples[sample].row]]; },
        [&](const StripRow& product) {
          std::ranges::transform(product.values, w.logits[product.operand] + product.first_column,
                                 [scale = op.scale](float logit) { return logit * scale; });
        });
    w.logit_count = op.tokens;
    w.sampled.resize(count);
    executor_.pool().Run(count, [&](int sample, int thread) {
      w.sampled[sample] = samplers_[thread].Choose(w.logits.First(sample, op.tokens), samples[sample]);
    });
  }

  void End(Workspace& workspace) override {
    CpuWorkspace& w = Cast(workspace);
    w.sampled.resize(w.batch->samples.size());
    w.unfinished.push_back(w.sampled);
    w.batch = nullptr;
  }

  absl::StatusOr<std::vector<SampleResult>> Finish(Workspace& workspace) override {
    CpuWorkspace& w = Cast(workspace);
    CHECK(!w.unfinished.empty());
    std::vector<SampleResult> results = std::move(w.unfinished.front());
    w.unfinished.pop_front();
    RETURN_IF_ERROR(std::exchange(w.expert_status, absl::OkStatus()));
    return results;
  }

  absl::Status ExportRouted(Workspace& workspace, RoutedRows& routed) override {
    const CpuWorkspace& w = Cast(workspace);
    routed.top_k = w.top_k;
    routed.picks.assign(w.experts.begin(), w.experts.begin() + w.rows * w.top_k);
    routed.rows.resize(sizeof(uint16_t) * w.rows * w.shape.hidden);
    return CopyOut(w.routed, w.rows, w.shape.hidden, routed.rows);
  }

  absl::Status ImportRouted(Workspace& workspace, const RoutedRows& routed) override {
    CpuWorkspace& w = Cast(workspace);
    ASSIGN_OR_RETURN(w.rows, CountRoutedRows(routed, w.shape));
    w.top_k = routed.top_k;
    std::ranges::copy(routed.picks, w.experts.begin());
    return CopyIn(routed.rows, w.rows, w.shape.hidden, w.routed);
  }

  absl::Status ExportOutputs(Workspace& workspace, std::span<std::byte> outputs) override {
    CpuWorkspace& w = Cast(workspace);
    RETURN_IF_ERROR(std::exchange(w.expert_status, absl::OkStatus()));
    return CopyOut(w.outputs, w.rows * w.top_k, w.shape.hidden, outputs);
  }

  absl::Status ImportOutputs(Workspace& workspace, std::span<const std::byte> outputs) override {
    CpuWorkspace& w = Cast(workspace);
    return CopyIn(outputs, w.rows * w.top_k, w.shape.hidden, w.outputs);
  }

  absl::StatusOr<std::vector<float>> ReadLogits(Workspace& workspace) override {
    const CpuWorkspace& w = Cast(workspace);
    std::vector<float> logits;
    for (size_t sample = 0; sample < w.sampled.size(); ++sample) {
      logits.insert(logits.end(), w.logits[sample], w.logits[sample] + w.logit_count);
    }
    return logits;
  }

 private:
  Executor executor_;
  HugePageArena arena_;
  std::vector<Sampler> samplers_;  // For each thread.
};

}  // namespace
}  // namespace cpu

absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(int threads) {
  if (threads < 0 || threads > cpu::kMaxThreads) {
    return absl::InvalidArgumentError(
        absl::StrCat("the number of threads must be from 0 to ", cpu::kMaxThreads, ", not ", threads));
  }
  return std::make_unique<cpu::CpuBackend>(threads > 0 ? threads : cpu::AvailableCores());
}

}  // namespace turnout
