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

// Processors prefetch only so far along any one stream of addresses, so a core that follows several reads
// memory faster: by a third, on Zen 3.
constexpr int kMemoryStreams = 4;

// One group of one panel: kCodeVectors vectors of codes, dealt out over kPlanes arrays, and its scales in
// another.
template <int kCodeVectors, int kScaleBytes, int kPlanes = kMemoryStreams>
class PanelGroup {
  static constexpr int kPlaneVectors = kCodeVectors / kPlanes;
  static constexpr int kPageBytes = 4096;
  // Planes start at different places within a page, so that they do not compete for sets of the cache.
  static constexpr int kStaggerBytes = 9 * kFetchBytes;

 public:
  static constexpr int kStepBytes = kPlaneVectors * kVectorBytes;  // From one group to the next in a plane.

  static constexpr int64_t Bytes(int64_t groups) {
    return kPlanes * PlaneBytes(groups) + groups * kScaleBytes;
  }

  PanelGroup(const Panels& panels, int64_t panel)
      : plane_bytes_(PlaneBytes(panels.count * panels.groups)),
        codes_(panels.memory + panel * panels.groups * kStepBytes),
        scales_(panels.memory + kPlanes * plane_bytes_ + panel * panels.groups * kScaleBytes) {}

  HWY_INLINE void Advance() {
    codes_ += kStepBytes;
    scales_ += kScaleBytes;
  }

  template <typename T = uint8_t>
  HWY_INLINE T* Codes(int vector) const {
    return reinterpret_cast<T*>(codes_ + vector / kPlaneVectors * plane_bytes_ +
                                vector % kPlaneVectors * kVectorBytes);
  }
  HWY_INLINE uint16_t* Scales() const { return reinterpret_cast<uint16_t*>(scales_); }

  const uint8_t* Plane(int plane) const { return Codes(plane % kPlanes * kPlaneVectors); }

 private:
  static constexpr int64_t PlaneBytes(int64_t groups) {
    return (groups * kStepBytes + kPageBytes - 1) / kPageBytes * kPageBytes + kStaggerBytes;
  }

  int64_t plane_bytes_;
  std::byte* codes_;
  std::byte* scales_;
};

// Each lane holds two consecutive weights.
struct Bf16Format {
  static constexpr int kTileRows = 6;
  static constexpr bool kWidens = false;
  static constexpr int kPairs = kWeightGroup / 2;

  using Group = PanelGroup<kPairs * kPanelVectors, 0>;
  struct Operand {
    Bf16Pairs::Factor factors[kWeightGroup];
  };

  static HWY_INLINE uint16_t* Pair(const Group& weights, int pair, int column) {
    return weights.Codes<uint16_t>(pair * kPanelVectors) + 2 * column;
  }

  static HWY_INLINE void Pack(const SourceRow* sources, int first, const Group& weights) {
    for (int column = 0; column < kPanelColumns; ++column) {
      float values[kWeightGroup];
      ReadGroup(sources[column], first, values);
      uint16_t bits[kWeightGroup];
      for (int i = 0; i < kWeightGroup; ++i) bits[i] = ToBf16(values[i]);
      for (int pair = 0; pair < kPairs; ++pair) std::memcpy(Pair(weights, pair, column), bits + 2 * pair, 4);
    }
  }

  static HWY_INLINE float Value(const Group& weights, int column, int i) {
    return FromBf16(Pair(weights, i / 2, column)[i % 2]);
  }

  static HWY_INLINE void Encode(const float* values, Operand& operand) {
    Bf16Pairs::Encode(values, kWeightGroup, operand.factors);
  }

  template <int kRows>
  static HWY_INLINE void Accumulate(const Group& weights, const Operand* const (&rows)[kRows], int64_t group,
                                    F32 (&totals)[kRows][kPanelVectors]) {
    const Bf16Pairs::Factor* factors[kRows];
    TURNOUT_UNROLL
    for (int r = 0; r < kRows; ++r) factors[r] = rows[r][group].factors;
    TURNOUT_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      Bf16Pairs::Accumulate(factors, 2 * pair, Pair(weights, pair, 0), totals);
    }
  }
};

// The low-bit formats multiply bytes, a quad of four inputs in each lane. The instructions want one side
// unsigned, so they take codes with kZero added, and the sum starts from a value that takes it away again.
constexpr int kQuads = kWeightGroup / 4;

// In each of these types, a code is stored in kBits bits with kStoredZero added, and `Decode` makes the
// multiplier's bytes of that.

struct Int4Codes {
  static constexpr WeightFormat kFormat = WeightFormat::kInt4;
  static constexpr int kBits = 4;
  static constexpr int kPlanes = kMemoryStreams;
  static constexpr int kZero = 8;
  static constexpr int kStoredZero = kZero;

  static HWY_INLINE U8 Decode(U8 stored) { return stored; }
  static HWY_INLINE uint16_t ScaleToBf16(uint16_t scale) { return scale; }
};

// Twice an E2M1 value is an integer, and half its scale is a bf16.
struct Mxfp4Codes : Int4Codes {
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp4;
  static constexpr int kZero = 12;
  static constexpr int kStoredZero = 0;

  static HWY_INLINE U8 Decode(U8 stored) {
    const U8 doubled =
        hn::Dup128VecFromValues(kU8, 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    return hn::TableLookupBytes(doubled, stored);
  }
  static HWY_INLINE uint16_t ScaleToBf16(uint16_t exponent) { return ToBf16(Mxfp4Value(1, exponent)); }
};

// Without VNNI, two products of whole bytes would saturate, so the codes stay signed.
struct Int8Codes : Int4Codes {
  static constexpr WeightFormat kFormat = WeightFormat::kInt8;
  static constexpr int kBits = 8;
  static constexpr int kZero = kHasVnni ? 128 : 0;
  static constexpr int kStoredZero = kZero;
};

// Either 4-bit format after `Widen`. It is read from the cache, where one plane is enough.
struct WideCodes : Int4Codes {
  static constexpr int kBits = 8;
  static constexpr int kPlanes = 1;
};

// A group's products are summed exactly, as integers, and then scaled and added to the row's total.
template <typename Codes>
struct LowBitFormat {
  // Without VNNI, a group of 4-bit products is summed in the two halves of each lane and widened only once.
  static constexpr bool kHalfSums = !kHasVnni && Codes::kFormat != WeightFormat::kInt8;
  static constexpr bool kWidens = kHalfSums;
  static constexpr int kTileRows = kHasVnni || Codes::kFormat == WeightFormat::kInt4 ? 5 : 4;
  static constexpr int kQuadsPerByte = 8 / Codes::kBits;
  static constexpr int kScaleBytes = kPanelColumns * sizeof(uint16_t);

  using Group = PanelGroup<kQuads / kQuadsPerByte * kPanelVectors, kScaleBytes, Codes::kPlanes>;
  struct Operand {
    int8_t codes[kWeightGroup];
    float scale;
    uint32_t start;
  };

  // Scales are bf16, and those of vectors 2n and 2n + 1 share their lanes.
  static HWY_INLINE uint16_t& Scale(const Group& weights, int vector, int lane) {
    return weights.Scales()[2 * (vector / 2 * kLanes + lane) + vector % 2];
  }

  static HWY_INLINE U8 Load(const Group& weights, int quad, int vector) {
    U32 stored = LoadAs(kU32, weights.Codes(quad / kQuadsPerByte * kPanelVectors + vector));
    if constexpr (Codes::kBits == 4) {
      stored = hn::And(quad % 2 == 0 ? stored : hn::ShiftRight<4>(stored), hn::Set(kU32, 0x0f0f0f0f));
    }
    return Codes::Decode(hn::BitCast(kU8, stored));
  }

  static HWY_INLINE void Pack(const SourceRow* sources, int first, const Group& weights) {
    for (int v = 0; v < kPanelVectors; ++v) {
      LaneGroups groups;
      QuantizeGroups(Codes::kFormat, sources + v * kLanes, first, groups);
      for (int lane = 0; lane < kLanes; ++lane)
        Scale(weights, v, lane) = Codes::ScaleToBf16(groups.scales[lane]);
      for (int word = 0; word < kQuads / kQuadsPerByte; ++word) {
        U32 bits = hn::Zero(kU32);
        TURNOUT_UNROLL
        for (int i = 0; i < 4 * kQuadsPerByte; ++i) {
          const U32 code = hn::Add(LoadAs(kU32, groups.codes[4 * kQuadsPerByte * word + i]),
                                   hn::Set(kU32, Codes::kStoredZero));
          bits = hn::Or(bits, hn::ShiftLeftSame(hn::And(code, hn::Set(kU32, 255)), i % 4 * 8 + i / 4 * 4));
        }
        hn::StoreU(hn::BitCast(kU8, bits), kU8, weights.Codes(word * kPanelVectors + v));
      }
    }
  }

  static HWY_INLINE float Value(const Group& weights, int column, int i) {
    uint8_t codes[kLanes][4];
    hn::StoreU(Load(weights, i / 4, column / kLanes), kU8, codes[0]);
    const auto code = static_cast<int8_t>(codes[column % kLanes][i % 4] - Codes::kZero);
    return static_cast<float>(code) * FromBf16(Scale(weights, column / kLanes, column % kLanes));
  }

  // Gives each code a byte of its own, so that many tiles can share the cost of unpacking.
  static HWY_INLINE void Widen(const Group& weights, const auto& wide) {
    std::memcpy(wide.Scales(), weights.Scales(), kScaleBytes);
    ForTile<kQuads, kPanelVectors>([&](int quad, int v) HWY_ATTR {
      hn::StoreU(Load(weights, quad, v), kU8, wide.Codes(quad * kPanelVectors + v));
    });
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
  static HWY_INLINE void Accumulate(const Group& weights, const Operand* const (&rows)[kRows], int64_t group,
                                    F32 (&totals)[kRows][kPanelVectors]) {
    I32 sums[kRows][kPanelVectors];
    TURNOUT_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      U8 codes[kPanelVectors];
      TURNOUT_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) codes[v] = Load(weights, quad, v);
      ForTile<kRows, kPanelVectors>([&](int r, int v) HWY_ATTR {
        const Operand& operand = rows[r][group];
        const I32 sum = quad == 0 ? BroadcastWord(kI32, &operand.start) : sums[r][v];
        sums[r][v] = AddQuad(codes[v], BroadcastWord(kI8, operand.codes + 4 * quad), sum);
        Pin(sums[r][v]);
      });
    }
    ForTile<kRows, kPanelVectors>([&](int r, int v) HWY_ATTR {
      const I32 sum = kHalfSums ? AddHalves(hn::BitCast(kI16, sums[r][v])) : sums[r][v];
      const F32 scale = hn::Mul(Bf16Half(LoadAs(kU32, &Scale(weights, v - v % 2, 0)), v % 2),
                                hn::Set(kF32, rows[r][group].scale));
      totals[r][v] = hn::MulAdd(hn::ConvertTo(kF32, sum), scale, totals[r][v]);
    });
  }
};

}  // namespace turnout::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
