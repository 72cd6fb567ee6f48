// Zeroed memory straight from the system, which costs nothing until it is written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "kernels/numerics.h"

namespace turnout::cpu {

inline constexpr int kCacheLineBytes = 64;

// Starts on a cache line.
using Memory = std::shared_ptr<std::byte>;

// Committed a small page at a time.
absl::StatusOr<Memory> Reserve(int64_t bytes);

// Packs allocations side by side in huge pages, so that streaming through small matrices misses the TLB no
// more than streaming through large ones. A chunk goes back to the system with its last allocation.
class HugePageArena {
 public:
  absl::StatusOr<Memory> Allocate(int64_t bytes);

 private:
  std::weak_ptr<std::byte> chunk_;
  std::byte* next_ = nullptr;
  int64_t free_bytes_ = 0;
};

// Rounds up to an odd number of cache lines, so that rows this far apart do not compete for a few sets of the
// cache.
constexpr int64_t RowStrideBytes(int64_t bytes) {
  return (CeilDiv(bytes, kCacheLineBytes) | 1) * kCacheLineBytes;
}

// Rows of up to a fixed width.
template <typename T>
class RowBuffer {
 public:
  absl::Status Reserve(int64_t rows, int64_t width) {
    stride_ = RowStrideBytes(width * sizeof(T)) / sizeof(T);
    ASSIGN_OR_RETURN(memory_, cpu::Reserve(rows * stride_ * sizeof(T)));
    return absl::OkStatus();
  }

  int64_t stride() const { return stride_; }
  T* operator[](int64_t row) const { return reinterpret_cast<T*>(memory_.get()) + row * stride_; }
  std::span<T> First(int64_t row, size_t count) const { return {(*this)[row], count}; }

 private:
  Memory memory_;
  int64_t stride_ = 0;
};

}  // namespace turnout::cpu
