#include "kernels/cpu/packed_matrix.h"

#include <cmath>
#include <random>
#include <vector>

#include "gmock/gmock.h"
#include "kernels/cpu/executor.h"
#include "tests/kernels/cpu/targets.h"

namespace turnout::cpu {
namespace {

using enum WeightFormat;
constexpr WeightFormat kFormats[] = {kBf16, kInt8, kInt4, kMxfp4};

float StoredValue(WeightFormat format, const TensorView& view, int row, int col) {
  if (format == kBf16) return RoundToBf16(view.At(row, col));
  return QuantizeGroup(format, view, row, col - col % kWeightGroup).Value(format, col % kWeightGroup);
}

TensorView ViewOf(const std::vector<float>& values, int cols) {
  return {.data = values.data(),
          .rows = static_cast<int>(values.size()) / cols,
          .cols = cols,
          .row_stride = cols};
}

class PackedMatrixTest : public TargetTest {
 protected:
  std::unique_ptr<PackedMatrix> Pack(WeightFormat format, const TensorView& view) {
    return PackedMatrix::Pack({format, {{view}}}, arena_, executor_.pool()).value();
  }

  void ExpectStoredExactly(const TensorView& view) {
    for (const WeightFormat format : kFormats) {
      const auto matrix = Pack(format, view);
      std::vector<float> values(view.cols);
      for (int row = 0; row < view.rows; ++row) {
        matrix->Unpack(row, values);
        for (int col = 0; col < view.cols; ++col) {
          ASSERT_EQ(values[col], StoredValue(format, view, row, col))
              << Name(format) << " " << row << " " << col;
        }
      }
    }
  }

  // [rows of `inputs`][outputs].
  std::vector<float> Multiply(const PackedMatrix& matrix, const TensorView& inputs) {
    const int groups = CeilDiv(inputs.cols, kWeightGroup);
    std::vector<std::vector<std::byte>> storage(inputs.rows,
                                                std::vector<std::byte>(groups * kMaxOperandGroupBytes));
    std::vector<const std::byte*> operands;
    for (int row = 0; row < inputs.rows; ++row) {
      const float* values = static_cast<const float*>(inputs.data) + inputs.Index(row, 0);
      matrix.kernels().MakeOperand({values, values + inputs.cols}, storage[row].data());
      operands.push_back(storage[row].data());
    }
    std::vector<RowBlock> blocks;
    AppendBlocks({.rows = inputs.rows}, RowBlock::kMaxRows, matrix.layout().tile_rows, blocks);
    std::vector<float> out(inputs.rows * matrix.outputs());
    executor_.Multiply(matrix, blocks, operands, [&](const StripRow& product) {
      std::ranges::copy(product.values, &out[product.operand * matrix.outputs() + product.first_column]);
    });
    return out;
  }

  std::vector<float> Normal(int count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    return values;
  }

  std::mt19937 random_;
  HugePageArena arena_;
  Executor executor_{2};
};
TURNOUT_TEST_EACH_TARGET(PackedMatrixTest);

TEST_P(PackedMatrixTest, HoldsTheSharedRoundingOfEverySource) {
  constexpr int kRows = 70;
  constexpr int kCols = 75;
  std::vector<float> values = Normal(kRows * kCols);
  for (int col = 0; col < kCols; ++col) {
    values[col] = 0;
    values[kCols + col] *= 1e-33F;
    values[2 * kCols + col] *= 1e15F;
    values[3 * kCols + col] = col % 2 == 0 ? -1 : 1;  // Tied extremes.
    values[4 * kCols + col] = 0.5F * static_cast<float>(col % 32 - 16);
  }
  ExpectStoredExactly(ViewOf(values, kCols));

  std::vector<uint16_t> bf16(values.size());
  std::ranges::transform(values, bf16.begin(), ToBf16);
  ExpectStoredExactly(
      {.dtype = Dtype::kBf16, .data = bf16.data(), .rows = kRows, .cols = kCols, .row_stride = kCols});
  ExpectStoredExactly({.dtype = Dtype::kBf16,
                       .data = bf16.data(),
                       .rows = 9,
                       .cols = kRows,
                       .row_stride = 1,
                       .col_stride = kCols});

  const uint8_t exponents[] = {0, 1, 2, 100, 127, 140};
  ExpectStoredExactly({.dtype = Dtype::kMxfp4,
                       .data = &bf16[5 * kCols],
                       .exponents = exponents,
                       .rows = 3,
                       .cols = 64,
                       .row_stride = 64});
}

TEST_P(PackedMatrixTest, TheLargestCodesDoNotSaturate) {
  // Each row is constant, so every product in a group is as large as it can be and has the same sign.
  constexpr int kCols = 64;
  std::vector<float> signs(kCols, 1.5F);
  signs.resize(2 * kCols, -1.5F);
  std::vector<float> weights = signs;
  // One weight of the other sign takes the int4 code -8, which leaves the rest at the highest.
  weights.resize(3 * kCols, 1.75F);
  weights[2 * kCols] = weights[2 * kCols + kWeightGroup] = -2;
  const TensorView view = ViewOf(weights, kCols);
  for (const WeightFormat format : kFormats) {
    const std::vector<float> out = Multiply(*Pack(format, view), ViewOf(signs, kCols));
    for (int i = 0; i < out.size(); ++i) {
      float sum = 0;
      for (int col = 0; col < kCols; ++col) sum += StoredValue(format, view, i % view.rows, col);
      EXPECT_NEAR(out[i], sum * signs[i / view.rows * kCols], 1e-3) << Name(format) << " " << i;
    }
  }
}

TEST_P(PackedMatrixTest, ARowHasTheSameBitsInABlockOfAnyHeight) {
  for (const int cols : {48, 4200}) {  // On both sides of the width up to which panels are widened.
    const std::vector<float> weights = Normal(67 * cols);
    const std::vector<float> inputs = Normal(131 * cols);
    for (const WeightFormat format : kFormats) {
      const auto matrix = Pack(format, ViewOf(weights, cols));
      TensorView rows = ViewOf(inputs, cols);
      const std::vector<float> all = Multiply(*matrix, rows);
      for (const int count : {1, 2, 3, 4, 5, 6, 7, 13, 29}) {
        rows.rows = count;
        const std::vector<float> some = Multiply(*matrix, rows);
        EXPECT_TRUE(std::equal(some.begin(), some.end(), all.begin())) << Name(format) << " " << count;
      }
    }
  }
}

TEST_P(PackedMatrixTest, RefusesPartsThatDoNotMatch) {
  const std::vector<float> values(24);
  const auto error = [&](const MatrixSource& source) {
    return PackedMatrix::Pack(source, arena_, executor_.pool()).status().ToString();
  };
  TensorView shorter = ViewOf(values, 4);
  --shorter.rows;
  EXPECT_THAT(error({}), testing::HasSubstr("no parts"));
  EXPECT_THAT(error({kBf16, {{ViewOf(values, 4), ViewOf(values, 6)}}}),
              testing::HasSubstr("of 4 and of 6 columns"));
  EXPECT_THAT(error({kBf16, {{ViewOf(values, 4)}, {shorter}}}), testing::HasSubstr("6 and 5 rows"));
  EXPECT_THAT(error({kBf16, {{ViewOf(values, 4), shorter}}, true}), testing::HasSubstr("equal height"));
}

TEST(AppendBlocksTest, CoversTheRowsInTheFewestRoundsWithinCapacity) {
  for (int rows = 0; rows < 400; ++rows) {
    for (const int capacity : {1, 7, 60, 61, 500}) {
      std::vector<RowBlock> blocks;
      AppendBlocks({.matrix = 3, .first = 10, .rows = rows}, capacity, 5, blocks);
      const int limit = std::min(capacity, RowBlock::kMaxRows);
      ASSERT_EQ(blocks.size(), CeilDiv(rows, limit));
      int next = 10;
      for (const RowBlock& block : blocks) {
        ASSERT_TRUE(block.matrix == 3 && block.first == next && block.rows <= limit)
            << rows << " " << capacity;
        next += block.rows;
      }
      ASSERT_EQ(next, 10 + rows);
    }
  }
}

}  // namespace
}  // namespace turnout::cpu
