// The real kernels and host code, under the emulator.
#include <tuple>

#include "gtest/gtest.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/cuda/emulator/devices.h"

namespace turnout {
namespace {

class Emulated : public testing::TestWithParam<std::tuple<int, CheckCase>> {};

TEST_P(Emulated, MatchesTheReference) {
  const auto& [device, tested] = GetParam();
  const auto backend = MakeCudaBackend(device);
  ASSERT_TRUE(backend.ok()) << backend.status();
  EXPECT_EQ((*backend)->Info().device.find("wgmma") != std::string::npos,
            emulator::kDevices[device].architecture == 90);
  ExpectConforms(**backend, tested);
}

std::string Name(const testing::TestParamInfo<Emulated::ParamType>& info) {
  return std::string(emulator::kDevices[std::get<0>(info.param)].name) + "_" + std::get<1>(info.param).name;
}

INSTANTIATE_TEST_SUITE_P(Cuda, Emulated,
                         testing::Combine(testing::Range<int>(0, emulator::kDevices.size()),
                                          testing::ValuesIn(CheckCases(CheckSize::kSmall))),
                         Name);

// `./run test-long` runs these, as a GPU with an H100's multiprocessors.
INSTANTIATE_TEST_SUITE_P(DISABLED_Full, Emulated,
                         testing::Combine(testing::Values(2),
                                          testing::ValuesIn(CheckCases(CheckSize::kFull))),
                         Name);

}  // namespace
}  // namespace turnout
