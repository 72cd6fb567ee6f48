// How each weight format lays out one group of a panel, and adds its products to a tile. Included once for
// each instruction set.
#if defined(TURNOUT_CPU_WEIGHT_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TURNOUT_CPU_WEIGHT_FORMATS_INL_H
#undef TURNOUT_CPU_WEIGHT_FORMATS_INL_H
#else
#define TURNOUT_CPU_WEIGHT_FORMATS_INL_H
#endif

#include "kernels/cpu/pair_products-inl.h"
#include "kernels/cpu/simd.h"
#include "kernels/formats.h"

HWY_BEFORE_NAMESPACE();
namespace turnout::cpu::HWY_NAMESPACE {

// AVX-512 has twice as many registers.
constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanelColumns = kPanelVectors * kLanes;

HWY_INLINE void ReadGroup(SourceRow source, int first, float* values) {
  const TensorView& view = *source.view;
  if (view.dtype == Dtype::kBf16 && view.col_stride == 1 && first + kWeightGroup <= view.cols) {
    uint16_t bits[kWeightGroup];
    std::memcpy(bits, static_cast<const char*>(view.data) + 2 * view.Index(source.row, first), sizeof(bits));
    for (int i = 0; i < kWeightGroup; ++i) values[i] = FromBf16(bits[i]);
    return;
  }
  for (int i = 0; i < kWeightGroup; ++i)
    values[i] = first + i < view.cols ? view.At(source.row, first + i) : 0;
}

struct Bf16Format {
  static constexpr int kTileRows = 6;

  struct Weights {
    uint16_t pairs[kWeightGroup / 2][kPanelColumns][2];
  };
  struct Operand {
    Bf16Pairs::Factor factors[kWeightGroup];
  };

  static HWY_INLINE void Pack(SourceRow source, int first, int column, Weights& weights) {
    float values[kWeightGroup];
    ReadGroup(source, first, values);
    uint16_t bits[kWeightGroup];
    for (int i = 0; i < kWeightGroup; ++i) bits[i] = ToBf16(values[i]);
    for (int i = 0; i < kWeightGroup; i += 2) std::memcpy(weights.pairs[i / 2][column], bits + i, 4);
  }

  static HWY_INLINE float Value(const Weights& weights, int column, int i) {
    return FromBf16(weights.pairs[i / 2][column][i % 2]);
  }

  static HWY_INLINE void Encode(const float* values, Operand& operand) {
    Bf16Pairs::Encode(values, kWeightGroup, operand.factors);
  }

  template <int kRows>
  static HWY_INLINE void Accumulate(const Weights& weights, const Operand* const (&rows)[kRows],
                                    int64_t group, F32 (&totals)[kRows][kPanelVectors]) {
    const Bf16Pairs::Factor* factors[kRows];
    TURNOUT_UNROLL
    for (int r = 0; r < kRows; ++r) factors[r] = rows[r][group].factors;
    for (int pair = 0; pair < kWeightGroup / 2; ++pair) {
      Bf16Pairs::Accumulate(factors, 2 * pair, weights.pairs[pair][0], totals);
    }
  }
};

// The low-bit formats multiply bytes, a quad of four inputs at a time. The instructions want one side
// unsigned, so `Load` returns codes with kZero added, and the sum starts from a value that takes it away
// again.
constexpr int kQuads = kWeightGroup / 4;

// Quads 2n and 2n + 1 share their bytes.
struct Nibbles {
  uint8_t bytes[kQuads / 2][kPanelColumns][4];

  HWY_INLINE void Set(int column, const uint8_t* nibbles) {
    for (int pair = 0; pair < kQuads / 2; ++pair) {
      uint32_t quads[2];
      std::memcpy(quads, nibbles + 8 * pair, sizeof(quads));
      const uint32_t both = quads[0] | quads[1] << 4;
      std::memcpy(bytes[pair][column], &both, sizeof(both));
    }
  }
  HWY_INLINE int Get(int column, int i) const { return (bytes[i / 8][column][i % 4] >> (i & 4)) & 15; }
  HWY_INLINE U8 Load(int quad, int vector) const {
    const U32 both = LoadAs(kU32, bytes[quad / 2][vector * kLanes]);
    return hn::And(hn::BitCast(kU8, quad % 2 == 0 ? both : hn::ShiftRight<4>(both)), hn::Set(kU8, 15));
  }
};

struct Int4Codes {
  static constexpr WeightFormat kFormat = WeightFormat::kInt4;
  static constexpr int kZero = 8;
  Nibbles nibbles;

  HWY_INLINE uint16_t Set(int column, const QuantizedGroup& group) {
    uint8_t codes[kWeightGroup];
    for (int i = 0; i < kWeightGroup; ++i) codes[i] = group.codes[i] + kZero;
    nibbles.Set(column, codes);
    return group.scale;
  }
  HWY_INLINE int Get(int column, int i) const { return nibbles.Get(column, i) - kZero; }
  HWY_INLINE U8 Load(int quad, int vector) const { return nibbles.Load(quad, vector); }
};

// Twice an E2M1 value is an integer, and half its scale is a bf16.
struct Mxfp4Codes {
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp4;
  static constexpr int kZero = 12;
  alignas(16) static constexpr uint8_t kDoubled[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                       12, 11, 10, 9,  8,  6,  4,  0};
  Nibbles nibbles;

  HWY_INLINE uint16_t Set(int column, const QuantizedGroup& group) {
    nibbles.Set(column, reinterpret_cast<const uint8_t*>(group.codes));
    return ToBf16(Mxfp4Value(1, group.scale));
  }
  HWY_INLINE int Get(int column, int i) const { return kDoubled[nibbles.Get(column, i)] - kZero; }
  HWY_INLINE U8 Load(int quad, int vector) const {
    return hn::TableLookupBytes(hn::LoadDup128(kU8, kDoubled), nibbles.Load(quad, vector));
  }
};

// Without VNNI, two products of whole bytes would saturate, so the codes stay signed.
struct Int8Codes {
  static constexpr WeightFormat kFormat = WeightFormat::kInt8;
  static constexpr int kZero = kHasVnni ? 128 : 0;
  uint8_t bytes[kQuads][kPanelColumns][4];

  HWY_INLINE uint16_t Set(int column, const QuantizedGroup& group) {
    uint8_t codes[kWeightGroup];
    for (int i = 0; i < kWeightGroup; ++i) codes[i] = group.codes[i] + kZero;
    for (int quad = 0; quad < kQuads; ++quad) std::memcpy(bytes[quad][column], codes + 4 * quad, 4);
    return group.scale;
  }
  HWY_INLINE int Get(int column, int i) const {
    return static_cast<int8_t>(bytes[i / 4][column][i % 4] - kZero);
  }
  HWY_INLINE U8 Load(int quad, int vector) const { return LoadAs(kU8, bytes[quad][vector * kLanes]); }
};

// A group's products are summed exactly, as integers, and then scaled and added to the row's total.
template <typename Codes>
struct LowBitFormat {
  // Without VNNI, a group of 4-bit products is summed in the two halves of each lane and widened only once.
  static constexpr bool kHalfSums = !kHasVnni && Codes::kFormat != WeightFormat::kInt8;
  static constexpr int kTileRows = kHasVnni || Codes::kFormat == WeightFormat::kInt4 ? 5 : 4;

  struct Weights {
    uint16_t scales[kPanelVectors / 2][kLanes][2];  // bf16. Vectors 2n and 2n + 1 share their lanes.
    Codes codes;
  };
  struct Operand {
    int8_t codes[kWeightGroup];
    float scale;
    uint32_t start;
  };

  static HWY_INLINE auto& Scale(auto& weights, int column) {
    return weights.scales[column / (2 * kLanes)][column % kLanes][column / kLanes % 2];
  }

  static HWY_INLINE void Pack(SourceRow source, int first, int column, Weights& weights) {
    QuantizedGroup group;
    if (source.view->dtype == Dtype::kMxfp4) {
      group = QuantizeGroup(Codes::kFormat, *source.view, source.row, first);
    } else {
      float values[kWeightGroup];
      ReadGroup(source, first, values);
      group = QuantizeGroup(Codes::kFormat, values);
    }
    Scale(weights, column) = weights.codes.Set(column, group);
  }

  static HWY_INLINE float Value(const Weights& weights, int column, int i) {
    return static_cast<float>(weights.codes.Get(column, i)) * FromBf16(Scale(weights, column));
  }

  static HWY_INLINE void Encode(const float* values, Operand& operand) {
    operand.scale = Quantize(values, kWeightGroup, operand.codes);
    int halves[2] = {};
    for (int i = 0; i < kWeightGroup; i += 4) {
      halves[0] -= operand.codes[i] + operand.codes[i + 1];
      halves[1] -= operand.codes[i + 2] + operand.codes[i + 3];
    }
    const uint32_t low = Codes::kZero * halves[0];
    const uint32_t high = Codes::kZero * halves[1];
    operand.start = kHalfSums ? (low & 0xffff) | high << 16 : low + high;
  }

  static HWY_INLINE I32 AddQuad(U8 codes, I8 inputs, I32 sum) {
    if constexpr (kHasVnni) {
      return hn::SumOfMulQuadAccumulate(kI32, codes, inputs, sum);
    } else if constexpr (kHalfSums) {
      return hn::BitCast(kI32,
                         hn::Add(hn::BitCast(kI16, sum), hn::SatWidenMulPairwiseAdd(kI16, codes, inputs)));
    } else {
      const I8 signs = hn::BitCast(kI8, codes);
      const I16 halves = hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, hn::Abs(signs)),
                                                    hn::IfNegativeThenNegOrUndefIfZero(signs, inputs));
      return hn::Add(sum, AddHalves(halves));
    }
  }

  static HWY_INLINE I32 AddHalves(I16 halves) {
    return hn::WidenMulPairwiseAdd(kI32, halves, hn::Set(kI16, 1));
  }

  template <int kRows>
  static HWY_INLINE void Accumulate(const Weights& weights, const Operand* const (&rows)[kRows],
                                    int64_t group, F32 (&totals)[kRows][kPanelVectors]) {
    I32 sums[kRows][kPanelVectors];
    TURNOUT_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      U8 codes[kPanelVectors];
      TURNOUT_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) codes[v] = weights.codes.Load(quad, v);
      ForTile<kRows, kPanelVectors>([&](int r, int v) HWY_ATTR {
        const Operand& operand = rows[r][group];
        const I32 sum = quad == 0 ? BroadcastWord(kI32, &operand.start) : sums[r][v];
        sums[r][v] = AddQuad(codes[v], BroadcastWord(kI8, operand.codes + 4 * quad), sum);
        Pin(sums[r][v]);
      });
    }
    ForTile<kRows, kPanelVectors>([&](int r, int v) HWY_ATTR {
      const I32 sum = kHalfSums ? AddHalves(hn::BitCast(kI16, sums[r][v])) : sums[r][v];
      const F32 scale =
          hn::Mul(Bf16Half(LoadAs(kU32, weights.scales[v / 2]), v % 2), hn::Set(kF32, rows[r][group].scale));
      totals[r][v] = hn::MulAdd(hn::ConvertTo(kF32, sum), scale, totals[r][v]);
    });
  }
};

}  // namespace turnout::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
