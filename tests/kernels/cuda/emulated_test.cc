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

INSTANTIATE_TEST_SUITE_P(Cuda, Emulated,
                         testing::Combine(testing::Range<int>(0, emulator::kDevices.size()),
                                          testing::ValuesIn(CheckCases(CheckSize::kSmall))),
                         [](const auto& info) {
                           return std::string(emulator::kDevices[std::get<0>(info.param)].name) + "_" +
                                  std::get<1>(info.param).name;
                         });

}  // namespace
}  // namespace turnout
