// A head's page of the KV cache, stored in fragment order, and how a token's heads are prepared and written
// to it.
#pragma once

#include <type_traits>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/weight_blocks.h"

namespace turnout::cuda {

// Keys, then values, each kUnits units of 32 lanes by eight numbers, which are two B fragments.
//   Key unit (j, b):  lane (quad, t) has key 8j + quad, dimensions 32b + 8t to 32b + 8t + 7.
//   Value unit n:     lane (quad, t) has dimension 8n + quad of the keys 8j + 2t + i, at 2j + i.
// Int8 pages end with the key scales and the value scales, each ordered as a value unit's quad is.
template <KvFormat kFormat, int kPaddedDim>
struct KvPage {
  static constexpr bool kInt8 = kFormat == KvFormat::kInt8;
  static constexpr int kDim = kPaddedDim;
  static constexpr int kUnits = kDim / 8;
  using Stored = std::conditional_t<kInt8, uint2, uint4>;  // A lane's part of a unit.
  static constexpr int kUnitBytes = 32 * sizeof(Stored);
  static constexpr int kValuesOffset = kUnits * kUnitBytes;
  static constexpr int kScalesOffset = 2 * kValuesOffset;
  static constexpr int kBytes = HeadPageBytes(kFormat, kDim);

  TURNOUT_DEVICE static char* Find(const AttentionParams& p, int page, int kv_head) {
    return p.cache + (int64_t{page} * p.heads.kv_heads + kv_head) * kBytes;
  }

  TURNOUT_DEVICE static int KeyUnit(int key_tile, int dim_block) {
    return key_tile * (kDim / 32) + dim_block;
  }

  TURNOUT_DEVICE static uint4 Unpack(Stored stored) {
    if constexpr (kInt8) {
      return {Int8Pair(stored.x), Int8Pair(stored.x >> 8), Int8Pair(stored.y), Int8Pair(stored.y >> 8)};
    } else {
      return stored;
    }
  }

  // Where number i of a lane's eight is stored; Int8Pair wants a pair's bytes two apart.
  TURNOUT_DEVICE static int Place(int i) { return kInt8 ? (i & 4) | (i & 1) << 1 | (i & 2) >> 1 : i; }
};

// The key, within its page, of number i of the eight that quad lane t holds.
TURNOUT_DEVICE int KeyInPage(int t, int i) { return i / 2 * 8 + 2 * t + i % 2; }

// Clears the bf16 values of the keys from `keys` on. They may be anything, and zero times NaN is NaN.
TURNOUT_DEVICE uint4 KeepValues(uint4 values, int t, int keys) {
  const auto mask = [&](int pair) {
    const int left = keys - KeyInPage(t, 2 * pair);
    return left >= 2 ? 0xffffffff : left == 1 ? 0xffffU : 0;
  };
  return {values.x & mask(0), values.y & mask(1), values.z & mask(2), values.w & mask(3)};
}

inline constexpr int kHeadLanes = 8;

// One head of one row, spread over kHeadLanes lanes.
template <int kDim>
struct HeadVector {
  static constexpr int kChunks = CeilDiv(kDim, 8 * kHeadLanes);
  Eight chunks[kChunks];

  TURNOUT_DEVICE static int FirstDim(int chunk) { return 8 * (kHeadLanes * chunk + Lane() % kHeadLanes); }
};

// Normalises, clamps and rotates head `head` of the row's q, k and v heads. A whole warp must call this.
template <int kDim>
TURNOUT_DEVICE HeadVector<kDim> PrepareHead(const AttentionParams& p, int row, int position, int head) {
  using Vector = HeadVector<kDim>;
  const auto [heads, kv_heads, head_dim] = p.heads;
  const uint16_t* row_start = p.qkv + int64_t{row} * (heads + 2 * kv_heads) * head_dim;
  const uint16_t* source = row_start + head * head_dim;
  const bool is_query = head < heads;
  const bool is_value = head >= heads + kv_heads;
  const int half = is_value ? 0 : p.rotary_dim / 2;
  const auto partner_dim = [&](int dim) {
    return dim >= 2 * half ? dim : dim < half ? dim + half : dim - half;
  };

  uint4 own[Vector::kChunks] = {};
  uint4 partner[Vector::kChunks] = {};
  TURNOUT_UNROLL
  for (int c = 0; c < Vector::kChunks; ++c) {
    if (Vector::FirstDim(c) >= head_dim) continue;
    own[c] = As<uint4>(source + Vector::FirstDim(c));
    partner[c] = As<uint4>(source + partner_dim(Vector::FirstDim(c)));
  }

  const NormParams& norm = is_query ? p.q_norm : p.k_norm;
  const float* norm_weight = is_value ? nullptr : norm.weight;
  float inverse_rms = 1;
  if (p.qk_norm != QkNorm::kNone) {
    float squares = 0;
    int count = head_dim;
    if (p.qk_norm == QkNorm::kPerHead) {
      TURNOUT_UNROLL
      for (const uint4 pairs : own) squares = AddSquares(squares, Widen(pairs));
    } else if (!is_value) {
      const int first_head = is_query ? 0 : heads;
      count *= is_query ? heads : kv_heads;
      norm_weight += (head - first_head) * head_dim;
      for (int dim = Vector::FirstDim(0); dim < count; dim += 8 * kHeadLanes) {
        squares = AddSquares(squares, LoadEight(row_start + first_head * head_dim + dim));
      }
    }
    inverse_rms = InverseRms(LaneSum<kHeadLanes>(squares), count, norm.epsilon);
  }
  const auto normalize = [&](uint4 pairs, int dim) {
    Eight v = Widen(pairs);
    if (norm_weight != nullptr) v = Normalize(v, inverse_rms, LoadEight(norm_weight + dim));
    if (p.clip > 0) {
      TURNOUT_UNROLL
      for (float& x : v.at) x = fminf(fmaxf(x, -p.clip), p.clip);
    }
    return v;
  };

  Vector result = {};
  TURNOUT_UNROLL
  for (int c = 0; c < Vector::kChunks; ++c) {
    const int dim = Vector::FirstDim(c);
    if (dim >= head_dim) continue;
    Eight& v = result.chunks[c] = normalize(own[c], dim);
    if (dim >= 2 * half) continue;
    const Eight other = normalize(partner[c], partner_dim(dim));
    const float* table = p.rope + int64_t{position} * p.rotary_dim + min(dim, partner_dim(dim));
    const Eight cos = LoadEight(table);
    const Eight sin = LoadEight(table + half);
    TURNOUT_UNROLL
    for (int i = 0; i < 8; ++i) {
      v.at[i] = fmaf(dim < half ? -other.at[i] : other.at[i], sin.at[i], v.at[i] * cos.at[i]);
    }
  }
  return result;
}

// Prepares a head, and writes a query to `query` or a key or value to its page. A whole warp must call this;
// lanes that are not `active` write nothing.
template <typename Page>
TURNOUT_DEVICE void PrepareAndStore(const AttentionParams& p, const PrefillRow& at, int head, bool active,
                                    uint16_t* query) {
  using Vector = HeadVector<Page::kDim>;
  Vector vector = PrepareHead<Page::kDim>(p, at.row, at.position, head);
  float largest = 0;
  if constexpr (Page::kInt8) {
    TURNOUT_UNROLL
    for (const Eight& chunk : vector.chunks) {
      TURNOUT_UNROLL
      for (const float x : chunk.at) largest = fmaxf(largest, fabsf(x));
    }
    largest = LaneMax<kHeadLanes>(largest);
  }
  if (!active) return;

  const int kv_index = head - p.heads.heads;
  const bool is_value = kv_index >= p.heads.kv_heads;
  char* page = Page::Find(p, at.page, is_value ? kv_index - p.heads.kv_heads : kv_index);
  const int key = at.position % kPageTokens;
  const int t = key % 8 / 2;
  const int place = key / 8 * 2 + key % 2;
  const float to_code = largest > 1e-30F ? 127 * Reciprocal(largest) : 0;
  if (Page::kInt8 && kv_index >= 0 && Lane() % kHeadLanes == 0) {
    As<float>(page + Page::kScalesOffset + ((is_value ? kPageTokens : 0) + 8 * t + place) * sizeof(float)) =
        largest * (1.0F / 127);
  }
  using Number = std::conditional_t<Page::kInt8, uint8_t, uint16_t>;
  TURNOUT_UNROLL
  for (int c = 0; c < Vector::kChunks; ++c) {
    const int dim = Vector::FirstDim(c);
    const Eight& v = vector.chunks[c];
    if (dim >= Page::kDim) continue;
    if (kv_index < 0) {
      StoreEight(query + dim, v);
      continue;
    }
    struct alignas(sizeof(typename Page::Stored)) {
      Number at[8];
    } numbers;
    TURNOUT_UNROLL
    for (int i = 0; i < 8; ++i) {
      numbers.at[Page::Place(i)] = Page::kInt8 ? __float2int_rn(v.at[i] * to_code) : MakePair(v.at[i], 0);
    }
    if (is_value) {
      Number* target = &As<Number>(page + Page::kValuesOffset + dim / 8 * Page::kUnitBytes) + 8 * t;
      TURNOUT_UNROLL
      for (int i = 0; i < 8; ++i) target[32 * i + Page::Place(place)] = numbers.at[Page::Place(i)];
    } else {
      As<decltype(numbers)>(page + Page::KeyUnit(key / 8, dim / 32) * Page::kUnitBytes +
                            (key % 8 * 4 + dim % 32 / 8) * sizeof(numbers)) = numbers;
    }
  }
}

// Calls `function` with a value of the page type that `p` needs.
template <typename Function>
void WithPageType(const AttentionParams& p, Function function) {
  const auto with_dim = [&]<KvFormat kFormat>() {
    switch (PaddedHeadDim(p.heads.head_dim)) {
      case 64:
        return function(KvPage<kFormat, 64>());
      case 96:
        return function(KvPage<kFormat, 96>());
      case 128:
        return function(KvPage<kFormat, 128>());
      default:
        return function(KvPage<kFormat, kMaxHeadDim>());
    }
  };
  if (p.kv_format == KvFormat::kInt8) {
    with_dim.template operator()<KvFormat::kInt8>();
  } else {
    with_dim.template operator()<KvFormat::kBf16>();
  }
}

}  // namespace turnout::cuda
