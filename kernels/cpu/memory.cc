#include "kernels/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/numerics.h"

namespace turnout::cpu {
namespace {

constexpr int kHugePageBytes = 2 << 20;
// Each chunk wastes part of one huge page, and what is never handed out is never committed.
constexpr int64_t kChunkBytes = 256 << 20;

}  // namespace

absl::StatusOr<Memory> Reserve(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  void* start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot reserve ", bytes >> 20, " MiB of memory"));
  }
  return Memory(static_cast<std::byte*>(start), [bytes](std::byte* memory) { munmap(memory, bytes); });
}

absl::StatusOr<Memory> HugePageArena::Allocate(int64_t bytes) {
  bytes = RoundUp(bytes, kCacheLineBytes);
  Memory chunk = chunk_.lock();
  if (chunk == nullptr || bytes > free_bytes_) {
    const int64_t chunk_bytes = std::max(RoundUp(bytes, kHugePageBytes), kChunkBytes);
    ASSIGN_OR_RETURN(chunk, Reserve(chunk_bytes + kHugePageBytes));
    chunk_ = chunk;
    next_ = chunk.get() + (-reinterpret_cast<uintptr_t>(chunk.get()) % kHugePageBytes);
    free_bytes_ = chunk_bytes;
    madvise(next_, chunk_bytes, MADV_HUGEPAGE);  // Only advice: small pages work too.
  }
  Memory allocation(chunk, next_);
  next_ += bytes;
  free_bytes_ -= bytes;
  return allocation;
}

}  // namespace turnout::cpu
