// How much more host memory this process may use.
#pragma once

#include <cstdint>
#include <filesystem>

namespace turnout {

// The least of what the machine has available and what each enclosing cgroup still allows. The file cache
// counts as available. `root` is where /proc and /sys are found.
int64_t AvailableHostBytes(const std::filesystem::path& root = "/");

}  // namespace turnout
