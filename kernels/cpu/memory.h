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

// Rows of up to a fixed width. Each starts on a cache line, and rows whose width is a power of two do not all
// compete for one set of the cache.
template <typename T>
class RowBuffer {
 public:
  absl::Status Reserve(int64_t rows, int64_t width) {
    stride_ = (CeilDiv(width * int64_t{sizeof(T)}, kCacheLineBytes) | 1) * kCacheLineBytes / sizeof(T);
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

}  // namespace turnout::cpu
