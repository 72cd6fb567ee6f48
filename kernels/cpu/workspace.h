// The activations of one batch, and the steps on them that several operations share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/batch.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/memory.h"
#include "kernels/operations.h"

namespace turnout::cpu {

struct HostVector : Vector {
  std::vector<float> values;
};

inline std::span<const float> Values(const Vector* vector) {
  return static_cast<const HostVector*>(vector)->values;
}

// The attention of some queries of one sequence to one KV head.
struct AttentionItem {
  const SequenceSlice* sequence = nullptr;
  int dropped_rows = 0;  // At the start of the sequence; queries are numbered from the next.
  int kv_head = 0;
  int first_query = 0;
  int queries = 0;
};

// A pick is numbered row * top_k + rank. A slot is its place once picks are sorted by expert.
struct CpuWorkspace : Workspace {
  static constexpr int kDropped = -1;

  static absl::StatusOr<std::unique_ptr<CpuWorkspace>> Create(const WorkspaceShape& shape,
                                                              Executor& executor);

  CpuWorkspace(const WorkspaceShape& shape, Executor& executor)
      : shape(shape), executor(executor), kernels(executor.row_kernels()) {}

  void NormalizeResidual(const Norm& norm, int row);
  // Adds the values of `bias`, if there is one, from `offset` on.
  void AddBias(const Vector* bias, int64_t offset, std::span<float> values) const;
  // Multiplies `count` rows by the first matrix of `matrix`, and adds `bias`. `input` gives a row's values.
  void Linear(const PackedMatrix& matrix, const Vector* bias, int count,
              absl::FunctionRef<const float*(int row)> input,
              absl::FunctionRef<void(const StripRow&)> receive);

  const WorkspaceShape shape;
  Executor& executor;
  const RowKernels& kernels;

  const Batch* batch = nullptr;
  int rows = 0;
  std::vector<const SequenceSlice*> sequence_of_row;
  std::vector<int> place_of_row;  // Where each row of the batch is now, or kDropped.
  RowBuffer<float> residual;
  RowBuffer<float> normed;
  RowBuffer<float> qkv;
  RowBuffer<float> attended;
  std::vector<AttentionItem> attention_items;

  RowBuffer<float> thread_rows;  // Scratch, a row for each thread.
  Memory operand_memory;         // For each row or sample, packed as closely as the format allows.
  std::vector<const std::byte*> operands;
  std::vector<RowBlock> blocks;

  int top_k = 0;
  RowBuffer<float> router_logits;
  std::vector<int32_t> experts;  // By pick.
  std::vector<float> weights;    // By pick.
  RowBuffer<uint16_t> routed;    // bf16, by row.
  std::vector<int32_t> pick_of_slot;
  std::vector<int32_t> next_slot;  // By expert.
  Memory activated_memory;         // An operand for each slot.
  RowBuffer<uint16_t> outputs;     // bf16, by pick.
  absl::Status expert_status;

  RowBuffer<float> logits;
  int logit_count = 0;
  std::vector<SampleResult> sampled;  // By the latest step.
  std::deque<std::vector<SampleResult>> unfinished;
};

// Equal operands, one after another.
class OperandRows {
 public:
  OperandRows(const Memory& memory, const PackedMatrix& matrix)
      : first_(memory.get()), stride_(Stride(matrix.inputs(), matrix.layout().operand_group_bytes)) {}

  static int64_t Stride(int inputs, int group_bytes = kMaxOperandGroupBytes) {
    return RowStrideBytes(CeilDiv<int64_t>(inputs, kWeightGroup) * group_bytes);
  }

  std::byte* operator[](int64_t row) const { return first_ + row * stride_; }

 private:
  std::byte* first_;
  int64_t stride_;
};

}  // namespace turnout::cpu
