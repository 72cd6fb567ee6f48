// The cases of `turnout check` as a test for any back end.
#pragma once

#include "gtest/gtest.h"
#include "tools/check/check.h"

namespace turnout {

inline void PrintTo(const CheckCase& tested, std::ostream* stream) { *stream << tested.name; }

inline void ExpectConforms(Backend& backend, const CheckCase& tested) {
  const absl::StatusOr<std::vector<CheckResult>> results = RunCheck(backend, tested);
  ASSERT_TRUE(results.ok()) << tested.name << ": " << results.status();
  for (const CheckResult& result : *results)
    EXPECT_LE(result.error, result.limit) << tested.name << ": " << result.name;
}

}  // namespace turnout
