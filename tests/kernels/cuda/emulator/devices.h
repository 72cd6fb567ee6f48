// The GPUs that the emulator can be, by the number that MakeCudaBackend takes.
#pragma once

#include <array>
#include <functional>

#include "kernels/cuda/runtime.h"
#include "tests/kernels/cuda/emulator/block.h"

namespace turnout::emulator {

struct Device {
  const char* name;
  int architecture;
  int multiprocessors;  // Few make blocks take several tasks; many make them split long sequences.
  int shared_bytes;
  Order order;  // Of blocks, warps and lanes.
};

inline constexpr std::array<Device, 3> kDevices = {{
    {"SmallHopperForward", 90, 2, 227 << 10, Order::kForward},
    {"AmpereBackward", 86, 5, 99 << 10, Order::kBackward},
    {"HopperShuffled", 90, 132, 227 << 10, Order::kShuffled},
}};

// Runs the grid now, or adds it to the graph being recorded.
void LaunchGrid(cuda::Stream& stream, const cuda::LaunchShape& shape, std::function<void()> kernel);

}  // namespace turnout::emulator
