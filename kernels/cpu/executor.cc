#include "kernels/cpu/executor.h"

#include <algorithm>

namespace turnout::cpu {

void AppendBlocks(RowBlock all, int limit, int tile_rows, std::vector<RowBlock>& blocks) {
  limit = std::min(limit, RowBlock::kMaxRows);
  while (all.rows > 0) {
    const int even = CeilDiv(all.rows, CeilDiv(all.rows, limit));
    const int rows = std::min({RoundUp(even, tile_rows), limit, all.rows});
    blocks.push_back({all.matrix, all.first, rows});
    all.first += rows;
    all.rows -= rows;
  }
}

Executor::Executor(int threads) : pool_(threads), products_(threads) {}

void Executor::ForEachRow(int rows, absl::FunctionRef<void(int, int)> visit) {
  // A row's work is about what it costs to hand it to another thread.
  constexpr int kRowsPerItem = 2;
  pool_.Run(CeilDiv(rows, kRowsPerItem), [&](int item, int thread) {
    const int end = std::min(rows, (item + 1) * kRowsPerItem);
    for (int row = item * kRowsPerItem; row < end; ++row) visit(row, thread);
  });
}

void Executor::Multiply(const PackedMatrix& matrix, std::span<const RowBlock> blocks,
                        std::span<const std::byte* const> operands,
                        absl::FunctionRef<void(const StripRow&)> receive) {
  const int strips = matrix.strips();
  const int items = static_cast<int>(blocks.size()) * strips;
  pool_.Run(items, [&](int item, int thread) {
    const RowBlock& block = blocks[item / strips];
    const int strip = item % strips;
    auto& products = products_[thread].values;
    const int next = std::min(item + 1, items - 1);
    matrix.Multiply(block.matrix, strip, operands.subspan(block.first, block.rows), products[0],
                    matrix.FirstPanel(blocks[next / strips].matrix, next % strips));
    const int first_column = strip * kStripColumns;
    const size_t columns = std::min(kStripColumns, matrix.outputs() - first_column);
    for (int row = 0; row < block.rows; ++row) {
      receive({block.matrix, block.first + row, strip, first_column, {products[row], columns}});
    }
  });
}

}  // namespace turnout::cpu
