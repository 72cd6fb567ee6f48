// The CUDA back end on a real GPU. Without one, all that is tested is that its absence is reported as such.
#include "gtest/gtest.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/conformance.h"
#include "tests/server/engine/same_answer.h"

namespace turnout {
namespace {

bool HasGpu() { return !absl::IsNotFound(MakeCudaBackend(0).status()); }

TEST(Gpu, OneThatIsNotThereIsAnErrorThatSaysSo) {
  const absl::Status status = MakeCudaBackend(1000).status();
  EXPECT_EQ(status.code(), HasGpu() ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kNotFound);
  EXPECT_NE(status.message().find("visible"), std::string::npos) << status;
}

class OnGpu : public testing::TestWithParam<CheckCase> {};

TEST_P(OnGpu, MatchesTheReference) { ExpectConforms(*MakeCudaBackend(0).value(), GetParam()); }

// `turnout check` has the large cases too; these are few enough for compute-sanitizer.
INSTANTIATE_TEST_SUITE_P(Cuda, OnGpu,
                         testing::ValuesIn(HasGpu() ? CheckCases(CheckSize::kSmall)
                                                    : std::vector<CheckCase>()),
                         [](const auto& info) { return info.param.name; });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(OnGpu);

INSTANTIATE_TEST_SUITE_P(Cuda, SameAnswer,
                         testing::ValuesIn(HasGpu() ? SameAnswerCases([](const std::string&, int) {
                           return MakeCudaBackend(0);
                         })
                                                    : std::vector<SameAnswerCase>()),
                         SameAnswerName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(SameAnswer);

}  // namespace
}  // namespace turnout
