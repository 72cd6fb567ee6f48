#include "kernels/cpu/experts.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"

namespace turnout::cpu {
namespace {

// Below this, reading an expert's weights again costs more than an overflow round gains in balance.
constexpr int kMinRoundRows = 60;

// Highest first, and the lowest index among equals. Even among NaNs, the picks are distinct experts.
void PickHighest(std::span<const float> logits, std::span<int32_t> picks) {
  size_t held = 0;
  for (int expert = 0; expert < logits.size(); ++expert) {
    size_t place = held;
    for (; place > 0 && logits[expert] > logits[picks[place - 1]]; --place) {
      if (place < picks.size()) picks[place] = picks[place - 1];
    }
    if (place < picks.size()) picks[place] = expert;
    held = std::min(held + 1, picks.size());
  }
}

void WeighPicks(const RouteOp& op, std::span<const float> logits, std::span<const int32_t> picks,
                float* weights) {
  const bool softmax = op.score == RouterScore::kSoftmax;
  const auto score = [&](float logit) {
    return softmax ? std::exp(logit - logits[picks[0]]) : 1 / (1 + std::exp(-logit));
  };
  for (size_t i = 0; i < picks.size(); ++i) weights[i] = score(logits[picks[i]]);
  float divisor = 0;
  if (op.renormalize) {
    for (size_t i = 0; i < picks.size(); ++i) divisor += weights[i];
  } else if (softmax) {
    for (const float logit : logits) divisor += score(logit);
  } else {
    divisor = 1;
  }
  for (size_t i = 0; i < picks.size(); ++i) weights[i] = weights[i] / divisor * op.scale;
}

// Sorts the picks by expert, cuts each expert's slots into rounds, and returns the number of slots.
absl::StatusOr<int> Dispatch(CpuWorkspace& w, const ExpertsOp& op) {
  const PackedMatrix& gate_up = Packed(op.gate_up);
  const std::span<const int32_t> experts = std::span(w.experts).first(w.rows * w.top_k);
  w.next_slot.assign(gate_up.count(), 0);
  int slots = 0;
  for (const int32_t expert : experts) {
    if (expert < -1 || expert >= gate_up.count()) {
      return absl::InvalidArgumentError(
          absl::StrCat("a row picks expert ", expert, ", but only ", gate_up.count(), " are held here"));
    }
    if (expert < 0) continue;
    ++w.next_slot[expert];
    ++slots;
  }
  const int capacity = ExpertCapacity(op.capacity_factor, slots, gate_up.count(), kMinRoundRows);
  w.blocks.clear();
  for (int expert = 0, first = 0; expert < gate_up.count(); ++expert) {
    const int rows = std::exchange(w.next_slot[expert], first);
    AppendBlocks({expert, first, rows}, capacity, gate_up.layout().tile_rows, w.blocks);
    first += rows;
  }
  for (int pick = 0; pick < experts.size(); ++pick) {
    if (experts[pick] >= 0) w.pick_of_slot[w.next_slot[experts[pick]]++] = pick;
  }
  return slots;
}

}  // namespace

void Route(CpuWorkspace& w, const RouteOp& op) {
  const auto normalize = [&](int row) {
    w.NormalizeResidual(op.norm, row);
    w.kernels.Narrow(w.normed.First(row, w.shape.hidden), w.routed[row]);
    return w.normed[row];
  };
  if (op.router == nullptr) {
    w.top_k = 1;
    std::fill_n(w.experts.begin(), w.rows, 0);
    std::fill_n(w.weights.begin(), w.rows, 1.0F);
    w.executor.ForEachRow(w.rows, [&](int row, int /*thread*/) { normalize(row); });
    return;
  }
  w.top_k = op.top_k;
  const PackedMatrix& router = Packed(op.router);
  w.Linear(router, op.bias, w.rows, normalize, [&](const StripRow& product) {
    std::ranges::copy(product.values, w.router_logits[product.operand] + product.first_column);
  });
  w.executor.ForEachRow(w.rows, [&](int row, int /*thread*/) {
    const std::span<const float> logits = w.router_logits.First(row, router.outputs());
    const std::span<int32_t> picks = std::span(w.experts).subspan(row * op.top_k, op.top_k);
    PickHighest(logits, picks);
    WeighPicks(op, logits, picks, &w.weights[row * op.top_k]);
  });
}

void RunExperts(CpuWorkspace& w, const ExpertsOp& op) {
  const absl::StatusOr<int> slots = Dispatch(w, op);
  w.expert_status.Update(slots.status());
  if (!slots.ok()) return;
  const PackedMatrix& gate_up = Packed(op.gate_up);
  const PackedMatrix& down = Packed(op.down);

  // A row is prepared once, however many experts it goes to.
  const OperandRows inputs(w.operand_memory, gate_up);
  w.executor.ForEachRow(w.rows, [&](int row, int thread) {
    w.kernels.Widen(w.routed.First(row, w.shape.hidden), w.thread_rows[thread]);
    gate_up.kernels().MakeOperand(w.thread_rows.First(thread, w.shape.hidden), inputs[row]);
  });
  for (int slot = 0; slot < *slots; ++slot) w.operands[slot] = inputs[w.pick_of_slot[slot] / w.top_k];

  const OperandRows activated(w.activated_memory, down);
  const int width = down.inputs();
  w.executor.Multiply(gate_up, w.blocks, w.operands, [&](const StripRow& product) {
    constexpr int kGates = PackedMatrix::kStripGates;
    const int first = product.strip * kGates;
    const std::span<float> gates(product.values.data(), std::min(kGates, width - first));
    const int64_t bias_offset = int64_t{product.matrix} * 2 * width + first;
    w.AddBias(op.gate_up_bias, bias_offset, gates);
    w.AddBias(op.gate_up_bias, bias_offset + width, {gates.data() + kGates, gates.size()});
    w.kernels.Activate(op.activation, op.limit, gates.data());
    down.kernels().MakeOperand(
        gates, activated[product.operand] + product.strip * down.layout().operand_group_bytes);
  });

  for (int slot = 0; slot < *slots; ++slot) w.operands[slot] = activated[slot];
  w.executor.Multiply(down, w.blocks, w.operands, [&](const StripRow& product) {
    w.AddBias(op.down_bias, int64_t{product.matrix} * down.outputs() + product.first_column, product.values);
    w.kernels.Narrow(product.values, w.outputs[w.pick_of_slot[product.operand]] + product.first_column);
  });
}

void Combine(CpuWorkspace& w, const CombineOp& op) {
  w.executor.ForEachRow(w.rows, [&](int row, int thread) {
    const std::span<float> sum = w.thread_rows.First(thread, w.shape.hidden);
    std::ranges::fill(sum, 0.0F);
    for (int pick = row * w.top_k; pick < (row + 1) * w.top_k; ++pick) {
      w.kernels.AddScaled(w.outputs.First(pick, sum.size()), w.weights[pick], sum.data());
    }
    w.kernels.AddScaled(sum, op.scale, w.residual[row]);
    w.NormalizeResidual(op.next_norm, row);
  });
}

}  // namespace turnout::cpu
