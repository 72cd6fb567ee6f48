// The single-threaded kernels that are compiled once for each instruction set. Each `Best...` function
// returns those for the best set that the processor has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "kernels/formats.h"
#include "kernels/operations.h"
#include "kernels/tensor.h"

namespace turnout::cpu {

// Every instruction set's panel divides this.
inline constexpr int kStripColumns = 64;

// The weights of one output. With no view, they are zeros.
struct SourceRow {
  const TensorView* view = nullptr;
  int row = 0;
};

// A panel holds the weights of a few outputs, one in each vector lane, in the order in which they are read.
struct Panels {
  std::byte* memory = nullptr;
  int64_t count = 0;
  int groups = 0;  // Of kWeightGroup inputs, in each.
};

// An operand is a row of activations in the form that the format multiplies by.
struct MatrixLayout {
  int panel_columns = 0;
  int operand_group_bytes = 0;
  int tile_rows = 0;  // Rows that share one pass over a panel.
};

// The most that `operand_group_bytes` can be.
inline constexpr int kMaxOperandGroupBytes = kWeightGroup * sizeof(float);

struct StripProduct {
  int64_t first_panel = 0;
  int panel_count = 0;
  int64_t next_panel = 0;  // What this thread will probably read afterwards.
  std::span<const std::byte* const> operands;
  float* out = nullptr;  // [operands][kStripColumns].
};

// For one weight format.
class MatrixKernels {
 public:
  virtual ~MatrixKernels() = default;

  virtual MatrixLayout Layout() const = 0;
  virtual int64_t Bytes(const Panels& panels) const = 0;
  // Takes a source for each of the panel's columns.
  virtual void Pack(const SourceRow* sources, const Panels& panels, int64_t panel) const = 0;
  virtual void Unpack(const Panels& panels, int64_t column, std::span<float> values) const = 0;
  virtual void MakeOperand(std::span<const float> values, std::byte* operand) const = 0;
  virtual void Multiply(const Panels& panels, const StripProduct& product) const = 0;
};

// A query is one head of one row. The queries of a sequence that share a KV head are numbered by row, and
// then by head.
struct QueryBlock {
  static constexpr int kMaxQueries = 40;  // A multiple of every tile.

  int first_query = 0;
  int queries = 0;
  int heads_per_row = 0;
  int head_dim = 0;
  int first_position = 0;  // Of the sequence's first row.
  int window = 0;
  float scale = 0;
  // These three start at the first of the heads, and the first two at the sequence's first row.
  const float* q = nullptr;
  float* out = nullptr;
  const float* sinks = nullptr;
  int64_t q_stride = 0;
  int64_t out_stride = 0;
  const std::byte* cache = nullptr;  // The KV head's part of page 0.
  int64_t page_bytes = 0;
  const int32_t* pages = nullptr;
};

inline constexpr int kMaxHeadDim = 512;  // Beyond it, integer dot products could overflow.

// For one KV format.
class AttentionKernels {
 public:
  virtual ~AttentionKernels() = default;

  // Of one head in one page.
  virtual int HeadBytes(int head_dim) const = 0;
  virtual void Store(const float* key, const float* value, int head_dim, int slot, std::byte* head) const = 0;
  virtual void Attend(const QueryBlock& block) const = 0;
};

// Arithmetic on single rows.
class RowKernels {
 public:
  virtual ~RowKernels() = default;

  virtual const char* InstructionSet() const = 0;
  virtual void Normalize(std::span<const float> in, const float* weight, float epsilon, float* out) const = 0;
  // `angles` holds the cosines and then the sines.
  virtual void Rotate(std::span<const float> angles, float* head) const = 0;
  // out += scale * in.
  virtual void AddScaled(std::span<const float> in, float scale, float* out) const = 0;
  virtual void AddScaled(std::span<const uint16_t> in_bf16, float scale, float* out) const = 0;
  virtual void Narrow(std::span<const float> in, uint16_t* out_bf16) const = 0;
  virtual void Widen(std::span<const uint16_t> in_bf16, float* out) const = 0;
  // `gate_up` holds half a strip of gates and then as many ups. The results replace the gates.
  virtual void Activate(Activation activation, float limit, float* gate_up) const = 0;
};

std::unique_ptr<MatrixKernels> BestMatrixKernels(WeightFormat format);
std::unique_ptr<AttentionKernels> BestAttentionKernels(KvFormat format);
std::unique_ptr<RowKernels> BestRowKernels();

}  // namespace turnout::cpu
