#include "kernels/cpu/workspace.h"

#include <algorithm>

#include "absl/status/status_macros.h"

namespace turnout::cpu {

absl::StatusOr<std::unique_ptr<CpuWorkspace>> CpuWorkspace::Create(const WorkspaceShape& shape,
                                                                   Executor& executor) {
  auto w = std::make_unique<CpuWorkspace>(shape, executor);
  const auto [heads, kv_heads, head_dim] = shape.heads;
  const int64_t rows = shape.max_rows;
  const int64_t picks = rows * std::max(shape.top_k, 1);
  const int64_t operands = std::max(shape.max_rows, shape.max_samples);
  RETURN_IF_ERROR(w->residual.Reserve(rows, shape.hidden));
  RETURN_IF_ERROR(w->normed.Reserve(rows, shape.hidden));
  RETURN_IF_ERROR(w->qkv.Reserve(rows, (heads + 2 * kv_heads) * head_dim));
  RETURN_IF_ERROR(w->attended.Reserve(rows, heads * head_dim));
  RETURN_IF_ERROR(w->thread_rows.Reserve(executor.pool().threads(), shape.hidden));
  RETURN_IF_ERROR(w->router_logits.Reserve(rows, shape.experts));
  RETURN_IF_ERROR(w->routed.Reserve(rows, shape.hidden));
  RETURN_IF_ERROR(w->outputs.Reserve(picks, shape.hidden));
  RETURN_IF_ERROR(w->logits.Reserve(shape.max_samples, shape.vocab));
  ASSIGN_OR_RETURN(w->operand_memory,
                   Reserve(operands * OperandRows::Stride(std::max(shape.hidden, heads * head_dim))));
  ASSIGN_OR_RETURN(w->activated_memory, Reserve(picks * OperandRows::Stride(shape.expert_width)));
  w->sequence_of_row.resize(rows);
  w->place_of_row.resize(rows);
  w->attention_items.reserve(rows * heads);
  w->operands.resize(std::max(picks, operands));
  w->blocks.reserve(w->operands.size());
  w->experts.resize(picks);
  w->weights.resize(picks);
  w->pick_of_slot.resize(picks);
  w->next_slot.reserve(shape.experts + 1);
  w->sampled.reserve(shape.max_samples);
  return w;
}

void CpuWorkspace::NormalizeResidual(const Norm& norm, int row) {
  kernels.Normalize(residual.First(row, shape.hidden), Values(norm.weight).data(), norm.epsilon, normed[row]);
}

void CpuWorkspace::AddBias(const Vector* bias, int64_t offset, std::span<float> values) const {
  if (bias != nullptr) kernels.AddScaled(Values(bias).subspan(offset, values.size()), 1, values.data());
}

void CpuWorkspace::Linear(const PackedMatrix& matrix, const Vector* bias, int count,
                          absl::FunctionRef<const float*(int)> input,
                          absl::FunctionRef<void(const StripRow&)> receive) {
  const OperandRows prepared(operand_memory, matrix);
  executor.ForEachRow(count, [&](int row, int /*thread*/) {
    matrix.kernels().MakeOperand({input(row), static_cast<size_t>(matrix.inputs())}, prepared[row]);
  });
  for (int row = 0; row < count; ++row) operands[row] = prepared[row];
  blocks.clear();
  // A narrow matrix, such as a router, has too few strips to keep the threads busy on large blocks.
  const int tile_rows = matrix.layout().tile_rows;
  const int limit = RoundUp(CeilDiv(count * matrix.strips(), 4 * executor.pool().threads()), tile_rows);
  AppendBlocks({.rows = count}, limit, tile_rows, blocks);
  executor.Multiply(matrix, blocks, operands, [&](const StripRow& product) {
    AddBias(bias, product.first_column, product.values);
    receive(product);
  });
}

}  // namespace turnout::cpu
