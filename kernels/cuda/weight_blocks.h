// One small type for each weight format, which says how a block packs and unpacks.
//
// Unpack gives a lane its eight bf16 pairs: two 16 x 16 fragments. Pair p holds columns BlockColumn(lane, p)
// and the next, of the quad's even row if p is even and of its odd row if not. Sums are multiplied by
// kSumScale at the end.
#pragma once

#include <cstdint>

#include "kernels/cuda/collectives.h"
#include "kernels/cuda/packed_matrix.h"

namespace turnout::cuda {

TURNOUT_DEVICE int BlockColumn(int lane, int pair) { return pair / 2 * 8 + lane % 4 * 2; }

// Two int8 codes, in bytes 0 and 2, as bf16. The low seven bits go into the mantissa of 128, and the sign bit
// turns the 128 that is subtracted into 256.
TURNOUT_DEVICE uint32_t Int8Pair(uint32_t word) {
  return SubtractPairs(AndOr(word, 0x007f007f, 0x43004300), AndOr(word, 0x00800080, 0x43004300));
}

struct Bf16Block {
  static constexpr WeightFormat kFormat = WeightFormat::kBf16;
  static constexpr float kSumScale = 1;

  TURNOUT_DEVICE static uint32_t& Pair(char* block, int lane, int pair) {
    return As<uint32_t>(block + pair / 4 * 512 + lane * 16 + pair % 4 * 4);
  }

  TURNOUT_DEVICE static void Unpack(const char* block, int lane, uint32_t (&pairs)[8]) {
    TURNOUT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint4 words = As<uint4>(block + half * 512 + lane * 16);
      pairs[4 * half] = words.x;
      pairs[4 * half + 1] = words.y;
      pairs[4 * half + 2] = words.z;
      pairs[4 * half + 3] = words.w;
    }
  }
};

// A block of codes is 32 lanes of kWords words, then the scales of each quad's two rows. `Codes` says where
// the code of pair p goes in the low half of its word, and how the pair comes back; the pair's second code is
// 16 bits up.
template <typename Codes>
struct QuantizedBlock : Codes {
  static constexpr int kPairsPerWord = 8 / Codes::kWords;
  static constexpr int kScalesOffset = 32 * 4 * Codes::kWords;
  struct alignas(4 * Codes::kWords) Words {
    uint32_t at[Codes::kWords];
  };

  TURNOUT_DEVICE static void Pack(char* block, int quad, const QuantizedGroup (&rows)[2]) {
    TURNOUT_UNROLL
    for (int lane = 0; lane < 4; ++lane) {
      Words words = {};
      TURNOUT_UNROLL
      for (int pair = 0; pair < 8; ++pair) {
        const int8_t* codes = rows[pair % 2].codes + BlockColumn(lane, pair);
        const int place = pair % kPairsPerWord;
        words.at[pair / kPairsPerWord] |= Codes::Encode(codes[0], place) | Codes::Encode(codes[1], place)
                                                                               << 16;
      }
      As<Words>(block + (4 * quad + lane) * sizeof(Words)) = words;
    }
    Codes::StoreScales(block + kScalesOffset, quad, rows[0].scale, rows[1].scale);
  }

  TURNOUT_DEVICE static void Unpack(const char* block, int lane, uint32_t (&pairs)[8]) {
    const Words words = As<Words>(block + lane * sizeof(Words));
    const uint32_t scales = Codes::LoadScales(block + kScalesOffset, lane / 4);
    TURNOUT_UNROLL
    for (int pair = 0; pair < 8; ++pair) {
      pairs[pair] =
          ScalePair(Codes::Decode(words.at[pair / kPairsPerWord], pair % kPairsPerWord), scales, pair % 2);
    }
  }
};

struct Bf16Scales {
  static constexpr float kSumScale = 1;

  TURNOUT_DEVICE static void StoreScales(char* scales, int quad, uint32_t even, uint32_t odd) {
    As<uint32_t>(scales + 4 * quad) = even | odd << 16;
  }
  TURNOUT_DEVICE static uint32_t LoadScales(const char* scales, int quad) {
    return As<uint32_t>(scales + 4 * quad);
  }
};

struct Int8Codes : Bf16Scales {
  static constexpr WeightFormat kFormat = WeightFormat::kInt8;
  static constexpr int kWords = 4;

  TURNOUT_DEVICE static uint32_t Encode(int code, int place) { return (code & 255) << 8 * place; }
  TURNOUT_DEVICE static uint32_t Decode(uint32_t word, int place) { return Int8Pair(word >> 8 * place); }
};

struct Int4Codes : Bf16Scales {
  static constexpr WeightFormat kFormat = WeightFormat::kInt4;
  static constexpr int kWords = 2;

  TURNOUT_DEVICE static uint32_t Encode(int code, int place) { return (code + 8) << 4 * place; }
  // The nibble goes into the mantissa of 128, and 136 is subtracted.
  TURNOUT_DEVICE static uint32_t Decode(uint32_t word, int place) {
    return SubtractPairs(AndOr(word >> 4 * place, 0x000f000f, 0x43004300), 0x43084308);
  }
};

// With its sign in bit 15 and its magnitude in bits 8-6, an E2M1 code reads as a bf16 number 2^126 too small.
// Three of a half word's four codes are stored one shift away from there, and the fourth takes the bits left
// over. The scale restores all but 2^16 of the difference, so that it stays finite for exponents up to
// kMaxExponent.
struct Mxfp4Codes {
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp4;
  static constexpr int kWords = 2;
  static constexpr float kSumScale = 0x1p16F;
  static constexpr uint32_t kMaxExponent = 144;

  TURNOUT_DEVICE static uint32_t Encode(int code, int place) {
    if (place < 3) return ((code & 8) << 12 | (code & 7) << 6) >> 3 * place;
    return (code & 8) << 11 | (code & 4) << 11 | (code & 3) << 10;
  }
  TURNOUT_DEVICE static uint32_t Decode(uint32_t word, int place) {
    if (place < 3) return (word << 3 * place) & 0x81c081c0;
    return AndOr(word << 1, 0x80008000, AndOr(word >> 5, 0x01000100, (word >> 4) & 0x00c000c0));
  }

  TURNOUT_DEVICE static void StoreScales(char* scales, int quad, uint32_t even, uint32_t odd) {
    constexpr uint32_t kShift = 254 - kMaxExponent;
    As<uint16_t>(scales + 2 * quad) =
        (min(even, uint32_t{kMaxExponent}) + kShift) | (min(odd, uint32_t{kMaxExponent}) + kShift) << 8;
  }
  TURNOUT_DEVICE static uint32_t LoadScales(const char* scales, int quad) {
    return __byte_perm(As<uint16_t>(scales + 2 * quad), 0, 0x4140) << 7;
  }
};

// Calls `function` with a value of the format's block type.
template <typename Function>
void WithBlockType(WeightFormat format, Function function) {
  switch (format) {
    case WeightFormat::kBf16:
      return function(Bf16Block());
    case WeightFormat::kInt8:
      return function(QuantizedBlock<Int8Codes>());
    case WeightFormat::kInt4:
      return function(QuantizedBlock<Int4Codes>());
    case WeightFormat::kMxfp4:
      return function(QuantizedBlock<Mxfp4Codes>());
  }
}

}  // namespace turnout::cuda
