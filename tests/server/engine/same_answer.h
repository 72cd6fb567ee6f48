// "Same request, same answer" as tests for any back end. Link turnout_same_answer and write
//   INSTANTIATE_TEST_SUITE_P(Name, SameAnswer, testing::ValuesIn(SameAnswerCases(factory)), SameAnswerName);
#pragma once

#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "server/cluster/layout.h"

namespace turnout {

struct SameAnswerCase {
  BackendFactory make_backend;
  std::string family;
  std::optional<WeightFormat> weights;
  KvFormat kv = KvFormat::kBf16;
};

void PrintTo(const SameAnswerCase& tested, std::ostream* stream);

class SameAnswer : public testing::TestWithParam<SameAnswerCase> {};

// Between them, these have window, full, dense and routed layers, and each weight and KV format.
std::vector<SameAnswerCase> SameAnswerCases(const BackendFactory& make_backend);
std::string SameAnswerName(const testing::TestParamInfo<SameAnswerCase>& info);

}  // namespace turnout
