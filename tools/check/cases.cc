// The shapes that back ends are checked on.
#include "tools/check/check.h"

namespace turnout {

std::vector<CheckCase> CheckCases(CheckSize size) {
  using enum WeightFormat;
  constexpr KvFormat kKvInt8 = KvFormat::kInt8;
  std::vector<CheckCase> cases = {
      {.name = "bf16", .lengths = {300, 33, 3}, .sampler_trials = 12},
      {.name = "int8_ragged",
       .weights = kInt8,
       .kv = kKvInt8,
       .hidden = 104,
       .heads = {3, 1, 96},
       .rotary_dim = 48,
       .experts = 5,
       .width = 40,
       .renormalize = false,
       .vocab = 333},
      {.name = "int4_head_norm",
       .weights = kInt4,
       .kv = kKvInt8,
       .heads = {4, 2, 128},
       .rotary_dim = 128,
       .qk_norm = QkNorm::kPerHead,
       .experts = 40,
       .top_k = 6,
       .width = 32,
       .lengths = {140, 4}},
      {.name = "mxfp4_window_sinks",
       .weights = kMxfp4,
       .hidden = 96,
       .window = 40,
       .biases = true,
       .lengths = {200, 41}},
  };
  if (size == CheckSize::kShort) return cases;

  cases.insert(cases.end(),
               {
                   {.name = "dense_row_norm",
                    .hidden = 328,
                    .heads = {2, 2, 96},
                    .rotary_dim = 96,
                    .qk_norm = QkNorm::kWholeRow,
                    .clip = 2,
                    .experts = 0,
                    .top_k = 1,
                    .width = 296,
                    .lengths = {20, 9, 3}},
                   {.name = "head_256_sigmoid",
                    .weights = kInt4,
                    .hidden = 64,
                    .heads = {2, 1, 256},
                    .rotary_dim = 0,
                    .score = RouterScore::kSigmoid,
                    .lengths = {131, 3}},
                   {.name = "head_256_int8",
                    .kv = kKvInt8,
                    .hidden = 64,
                    .heads = {1, 1, 256},
                    .rotary_dim = 256,
                    .score = RouterScore::kSigmoid,
                    .renormalize = false,
                    .lengths = {40}},
                   {.name = "head_128_long_window",
                    .hidden = 32,
                    .heads = {1, 1, 128},
                    .rotary_dim = 128,
                    .window = 300,
                    .biases = true,
                    .experts = 2,
                    .width = 32,
                    .lengths = {530}},
                   {.name = "many_heads_many_sequences",
                    .weights = kMxfp4,
                    .kv = kKvInt8,
                    .hidden = 64,
                    .heads = {18, 1, 16},
                    .rotary_dim = 16,
                    .experts = 4,
                    .lengths = {3, 4, 5, 6, 7, 8, 9, 3, 4, 5, 34}},
                   {.name = "many_experts",
                    .weights = kInt8,
                    .hidden = 32,
                    .heads = {1, 1, 32},
                    .rotary_dim = 32,
                    .experts = 160,
                    .top_k = 9,
                    .width = 16,
                    .renormalize = false,
                    .lengths = {250}},
                   {.name = "sampler", .hidden = 32, .vocab = 9001, .lengths = {3}, .sampler_trials = 48},
               });
  if (size == CheckSize::kSmall) return cases;

  for (const WeightFormat format : {kBf16, kInt8, kInt4, kMxfp4}) {
    const bool odd = format == kInt8 || format == kMxfp4;
    cases.push_back({.name = std::string(Name(format)) + "_large",
                     .weights = format,
                     .kv = format == kInt8 || format == kInt4 ? kKvInt8 : KvFormat::kBf16,
                     .hidden = odd ? 960 : 1024,
                     .heads = {8, odd ? 2 : 1, odd ? 64 : 128},
                     .qk_norm = odd ? QkNorm::kNone : QkNorm::kPerHead,
                     .window = format == kMxfp4 ? 128 : 0,
                     .biases = format == kMxfp4,
                     .experts = odd ? 8 : 32,
                     .top_k = odd ? 2 : 4,
                     .width = odd ? 480 : 256,
                     .vocab = 4000,
                     .lengths = {1300, 257, 128, 64, 31, 3}});
  }
  cases.push_back(
      {.name = "sampler_large", .hidden = 64, .vocab = 201'088, .lengths = {3}, .sampler_trials = 200});
  return cases;
}

}  // namespace turnout
