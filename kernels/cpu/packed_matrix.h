// Weights in the order in which the matrix kernels read them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/operations.h"

namespace turnout::cpu {

// Each output is a column, and a strip of kStripColumns columns is the unit of work. A gated matrix's strip
// holds half as many gates and then their ups, so one strip yields one whole group of the next product's
// operand.
class PackedMatrix : public Matrix {
 public:
  static constexpr int kStripGates = kStripColumns / 2;
  static_assert(kStripGates == kWeightGroup);

  static absl::StatusOr<std::unique_ptr<PackedMatrix>> Pack(const MatrixSource& source, HugePageArena& arena,
                                                            ThreadPool& pool);

  int count() const { return count_; }
  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }
  int groups() const { return CeilDiv(inputs_, kWeightGroup); }
  int strips() const { return CeilDiv(panels_ * layout_.panel_columns, kStripColumns); }
  const MatrixLayout& layout() const { return layout_; }
  const MatrixKernels& kernels() const { return *kernels_; }

  const std::byte* Strip(int matrix, int strip) const { return Panel(matrix, strip * kStripColumns); }
  int PanelsIn(int strip) const;
  // The weights of one output of the first matrix, which must not be gated.
  void Unpack(int output, std::span<float> values) const;

 private:
  std::byte* Panel(int matrix, int column) const;

  std::unique_ptr<MatrixKernels> kernels_;
  MatrixLayout layout_;
  int count_ = 0;
  int inputs_ = 0;
  int outputs_ = 0;
  int panels_ = 0;  // In each matrix.
  Memory memory_;
};

inline const PackedMatrix& Packed(const Matrix* matrix) { return *static_cast<const PackedMatrix*>(matrix); }

}  // namespace turnout::cpu
