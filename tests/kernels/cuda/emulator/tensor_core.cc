#include "tests/kernels/cuda/emulator/tensor_core.h"

#include <array>
#include <cstring>
#include <cute/tensor.hpp>
// CuTe's traits need its tensors first.
#include <cute/atom/copy_atom.hpp>
#include <cute/atom/mma_atom.hpp>

#include "kernels/numerics.h"
#include "tests/kernels/cuda/emulator/block.h"

namespace turnout::emulator {
namespace {

using MmaTraits = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
using WgmmaTraits = cute::MMA_Traits<
    cute::SM90::GMMA::MMA_64x256x16_F32BF16BF16_RS<cute::GMMA::Major::K, cute::GMMA::Major::K>>;

// [thread][value] its index in a column-major matrix.
template <typename Layout>
constexpr auto Tabulate() {
  std::array<std::array<int, cute::size<1>(Layout())>, cute::size<0>(Layout())> table;
  for (int thread = 0; thread < table.size(); ++thread) {
    for (int value = 0; value < table[0].size(); ++value) table[thread][value] = Layout()(thread, value);
  }
  return table;
}

const auto kMmaA = Tabulate<MmaTraits::ALayout>();
const auto kMmaB = Tabulate<MmaTraits::BLayout>();
const auto kMmaC = Tabulate<MmaTraits::CLayout>();
const auto kWgmmaA = Tabulate<WgmmaTraits::ALayout>();
const auto kWgmmaC = Tabulate<WgmmaTraits::CLayout>();
const auto kLoadedBits = Tabulate<cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>::DstLayout>();

using Sixteen = std::array<float, 16>;

float Number(const uint32_t* words, int index) { return FromBf16(words[index / 2] >> 16 * (index % 2)); }

float Dot(const Sixteen& a, const Sixteen& b) {
  float sums[4] = {};
  for (int k = 0; k < 16; ++k) sums[k % 4] += a[k] * b[k];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

template <typename Operands>
Operands& Lane(void* const* lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

struct MmaOperands {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
};

void RunMma(void* const* lanes) {
  Sixteen a[16];
  Sixteen b[8];
  for (int lane = 0; lane < 32; ++lane) {
    const auto& operands = Lane<MmaOperands>(lanes, lane);
    for (int i = 0; i < 8; ++i) a[kMmaA[lane][i] % 16][kMmaA[lane][i] / 16] = Number(operands.a, i);
    for (int i = 0; i < 4; ++i) b[kMmaB[lane][i] % 8][kMmaB[lane][i] / 8] = Number(operands.b, i);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      Lane<MmaOperands>(lanes, lane).sums[i] += Dot(a[kMmaC[lane][i] % 16], b[kMmaC[lane][i] / 16]);
    }
  }
}

struct LoadOperands {
  const void* row;
  uint32_t* words;
};

void RunLoad(void* const* lanes) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int word = 0; word < 4; ++word) {
      const int bit = kLoadedBits[lane][32 * word];
      std::memcpy(Lane<LoadOperands>(lanes, lane).words + word,
                  static_cast<const char*>(Lane<LoadOperands>(lanes, bit / 128).row) + bit % 128 / 8, 4);
    }
  }
}

// A warp's 16 rows of A, for both steps of k.
using WarpRows = std::array<std::array<Sixteen, 16>, 2>;

struct WgmmaOperands {
  const uint32_t* a;
  std::shared_ptr<const WarpRows> rows;
};

void GatherRows(void* const* lanes) {
  const auto rows = std::make_shared<WarpRows>();
  for (int lane = 0; lane < 32; ++lane) {
    auto& operands = Lane<WgmmaOperands>(lanes, lane);
    for (int i = 0; i < 16; ++i)
      (*rows)[i / 8][kWgmmaA[lane][i % 8] % 16][kWgmmaA[lane][i % 8] / 64] = Number(operands.a, i);
    operands.rows = rows;
  }
}

}  // namespace

void Mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
  MmaOperands operands = {sums, a, {b0, b1}};
  InWarp(&operands, RunMma);
}

void LoadMatrices(const void* shared_row, uint32_t* four_words) {
  LoadOperands operands = {shared_row, four_words};
  InWarp(&operands, RunLoad);
}

void StartWgmma(int columns, float* sums, const uint32_t* a, const char* shared_b) {
  WgmmaOperands operands = {a, nullptr};
  InWarp(&operands, GatherRows);
  Defer([=, rows = operands.rows, lane = CurrentThread() % 32] {
    for (int step = 0; step < 2; ++step) {
      for (int i = 0; i < columns / 2; ++i) {
        const int index = kWgmmaC[lane][i];
        uint32_t words[8];
        for (int chunk = 0; chunk < 2; ++chunk) {
          const int offset = shared_b - SharedBase() + index / 64 * 128 + 32 * step + 16 * chunk;
          std::memcpy(words + 4 * chunk, SharedBase() + cute::Swizzle<3, 4, 3>()(offset), 16);
        }
        Sixteen b;
        for (int k = 0; k < 16; ++k) b[k] = Number(words, k);
        sums[i] += Dot((*rows)[step][index % 16], b);
      }
    }
  });
}

}  // namespace turnout::emulator
