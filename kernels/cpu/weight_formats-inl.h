// How each weight format lays out one group of a panel, and adds its products to a tile. Included once for
// each instruction set.
#if defined(TURNOUT_CPU_WEIGHT_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TURNOUT_CPU_WEIGHT_FORMATS_INL_H
#undef TURNOUT_CPU_WEIGHT_FORMATS_INL_H
#else
#define TURNOUT_CPU_WEIGHT_FORMATS_INL_H
#endif

#include "kernels/cpu/pair_products-inl.h"
#include "kernels/cpu/rounding-inl.h"
#include "kernels/cpu/simd.h"
#include "kernels/formats.h"

HWY_BEFORE_NAMESPACE();
namespace turnout::cpu::HWY_NAMESPACE {

// AVX-512 has twice as many registers.
constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanelColumns = kPanelVectors * kLanes;

struct Bf16Format {
  static constexpr int kTileRows = 6;

  struct Weights {
    uint16_t pairs[kWeightGroup / 2][kPanelColumns][2];
  };
  struct Operand {
    Bf16Pairs::Factor factors[kWeightGroup];
  };

  static HWY_INLINE void Pack(const SourceRow* sources, int first, Weights& weights) {
    for (int column = 0; column < kPanelColumns; ++column) {
    float values[kWeightGroup];
    ReadGroup(sources[column], first, values);
    uint16_t bits[kWeightGroup];
    for (int i = 0; i < kWeightGroup; ++i) bits[i] = ToBf16(values[i]);
    for (int i = 0; i < kWeightGroup; i += 2) std::memcpy(weights.pairs[i / 2][column], bits + i, 4);
    }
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

// A quad's codes plus `zero`, as the bytes of each lane.
HWY_INLINE U32 JoinQuad(const LaneGroups& groups, int quad, int zero) {
  U32 bytes = hn::Zero(kU32);
  TURNOUT_UNROLL
  for (int i = 0; i < 4; ++i) {
    const U32 code = hn::Add(LoadAs(kU32, groups.codes[4 * quad + i]), hn::Set(kU32, zero));
    bytes = hn::Or(bytes, hn::ShiftLeftSame(hn::And(code, hn::Set(kU32, 255)), 8 * i));
  }
  return bytes;
}

// Quads 2n and 2n + 1 share their bytes.
struct Nibbles {
  uint8_t bytes[kQuads / 2][kPanelColumns][4];

  HWY_INLINE void Set(int vector, const LaneGroups& groups, int zero) {
    for (int pair = 0; pair < kQuads / 2; ++pair) {
      const U32 both = hn::Or(JoinQuad(groups, 2 * pair, zero), hn::ShiftLeft<4>(JoinQuad(groups, 2 * pair + 1, zero)));
      hn::StoreU(hn::BitCast(kU8, both), kU8, bytes[pair][vector * kLanes]);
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

  HWY_INLINE void Set(int vector, const LaneGroups& groups) { nibbles.Set(vector, groups, kZero); }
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

  HWY_INLINE void Set(int vector, const LaneGroups& groups) { nibbles.Set(vector, groups, 0); }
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

  HWY_INLINE void Set(int vector, const LaneGroups& groups) {
    for (int quad = 0; quad < kQuads; ++quad) {
      hn::StoreU(hn::BitCast(kU8, JoinQuad(groups, quad, kZero)), kU8, bytes[quad][vector * kLanes]);
    }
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

  static HWY_INLINE void Pack(const SourceRow* sources, int first, Weights& weights) {
    for (int v = 0; v < kPanelVectors; ++v) {
      LaneGroups groups;
      QuantizeGroups(Codes::kFormat, sources + v * kLanes, first, groups);
      weights.codes.Set(v, groups);
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint16_t scale = groups.scales[lane];
        Scale(weights, v * kLanes + lane) = Codes::kFormat == WeightFormat::kMxfp4 ? ToBf16(Mxfp4Value(1, scale)) : scale;
      }
    }
  }

  static HWY_INLINE float Value(const Weights& weights, int column, int i) {
    return static_cast<float>(weights.codes.Get(column, i)) * FromBf16(Scale(weights, column));
  }

  static HWY_INLINE void Encode(const float* values, Operand& operand) {
    I32 sums;
    operand.scale = Quantize(values, kWeightGroup, operand.codes, sums);
    if constexpr (kHalfSums) {  // The third and fourth input of each quad go to a lane's upper half.
      sums = hn::Mul(sums, hn::Dup128VecFromValues(kI32, 1, 1, 1 << 16, 1 << 16));
    }
    operand.start = -Codes::kZero * static_cast<uint32_t>(hn::ReduceSum(kI32, sums));
    // A negative lower half has borrowed from the upper, which will be added apart from it.
    if constexpr (kHalfSums) operand.start += (operand.start & 0x8000) << 1;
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
