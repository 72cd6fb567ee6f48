// Spreads the two kinds of loop that a step is made of, over rows and over matrix products, across the
// threads.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/thread_pool.h"

namespace turnout::cpu {

// Consecutive operands that go through one matrix.
struct RowBlock {
  // Few enough to stay in a core's own cache while the weights stream past, and a multiple of every tile.
  static constexpr int kMaxRows = 120;

  int matrix = 0;
  int first = 0;
  int rows = 0;
};

// Appends as few blocks of at most `limit` rows as cover `all`, of about equal size.
void AppendBlocks(RowBlock all, int limit, int tile_rows, std::vector<RowBlock>& blocks);

// One operand's products with one strip, which the receiver may overwrite.
struct StripRow {
  int matrix = 0;
  int operand = 0;
  int strip = 0;
  int first_column = 0;
  std::span<float> values;  // Padding columns are left out, but can be read.
};

class Executor {
 public:
  explicit Executor(int threads);

  ThreadPool& pool() { return pool_; }
  const RowKernels& row_kernels() const { return *row_kernels_; }

  void ForEachRow(int rows, absl::FunctionRef<void(int row, int thread)> visit);

  void Multiply(const PackedMatrix& matrix, std::span<const RowBlock> blocks,
                std::span<const std::byte* const> operands, absl::FunctionRef<void(const StripRow&)> receive);

 private:
  struct alignas(kCacheLineBytes) Products {
    float values[RowBlock::kMaxRows][kStripColumns];
  };

  ThreadPool pool_;
  std::unique_ptr<RowKernels> row_kernels_ = BestRowKernels();
  std::vector<Products> products_;  // For each thread.
};

}  // namespace turnout::cpu
