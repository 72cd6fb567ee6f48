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
  int strips() const { return CeilDiv(panels_each_, strip_panels_); }
  const MatrixLayout& layout() const { return layout_; }
  const MatrixKernels& kernels() const { return *kernels_; }

  int64_t FirstPanel(int matrix, int strip) const {
    return int64_t{matrix} * panels_each_ + strip * strip_panels_;
  }
  // Writes [operands][kStripColumns] products, and prefetches `next_panel`.
  void Multiply(int matrix, int strip, std::span<const std::byte* const> operands, float* out,
                int64_t next_panel) const;
  // The weights of one output of the first matrix, which must not be gated.
  void Unpack(int output, std::span<float> values) const { kernels_->Unpack(panels_, output, values); }

 private:
  std::unique_ptr<MatrixKernels> kernels_;
  MatrixLayout layout_;
  int count_ = 0;
  int inputs_ = 0;
  int outputs_ = 0;
  int panels_each_ = 0;  // For each matrix.
  int strip_panels_ = 0;
  Panels panels_;
  Memory memory_;
};

inline const PackedMatrix& Packed(const Matrix* matrix) { return *static_cast<const PackedMatrix*>(matrix); }

}  // namespace turnout::cpu
