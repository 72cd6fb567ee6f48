// Poisoned memory that ends at a page which faults, so that a kernel cannot run past it unnoticed.
#pragma once

#include <sys/mman.h>

#include <cstring>

#include "absl/log/check.h"
#include "kernels/numerics.h"

namespace turnout::emulator {

// NaN as f32 or bf16, and -1 as an integer.
inline constexpr char kPoison = -1;

class GuardedMemory {
 public:
  explicit GuardedMemory(size_t bytes) : mapped_bytes_(RoundUp(bytes, kPageBytes) + kPageBytes) {
    mapping_ = static_cast<char*>(
        mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    CHECK(mapping_ != MAP_FAILED);
    char* guard = mapping_ + mapped_bytes_ - kPageBytes;
    CHECK_EQ(mprotect(guard, kPageBytes, PROT_NONE), 0);
    std::memset(mapping_, kPoison, guard - mapping_);
    data_ = guard - RoundUp(bytes, 16);
  }
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory() { munmap(mapping_, mapped_bytes_); }

  char* data() const { return data_; }

 private:
  static constexpr int kPageBytes = 4096;

  size_t mapped_bytes_;
  char* mapping_;
  char* data_;
};

}  // namespace turnout::emulator
