// Runs one CUDA block on the host, with a fiber for each of its threads.
//
// It checks indexing, layouts and barriers: shared memory starts poisoned, a copy lands only when it is
// waited for, and a warp runs as far ahead of the others as barriers let it. It says nothing of speed, of
// races between blocks or kernels, or of how tensor cores round.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/status.h"

namespace turnout::emulator {

enum class Order { kForward, kBackward, kShuffled };

struct Index {
  unsigned x = 0;
  unsigned y = 0;
};

struct BlockLaunch {
  Index block;
  Index grid;
  int threads = 0;
  int shared_bytes = 0;
  Order order = Order::kForward;
  uint64_t seed = 0;
  std::function<void()> kernel;
};

// Fails if the threads deadlock.
absl::Status RunBlock(const BlockLaunch& launch);

// ---- What a running thread can call

const BlockLaunch& CurrentLaunch();
int CurrentThread();
char* SharedBase();

// Returns whether any thread passed true.
bool SynchronizeBlock(bool flag);

// Waits for the whole warp. One lane then calls `operation` with each lane's `operands`.
void InWarp(void* operands, void (*operation)(void* const* lanes));

void StartCopy(void* shared, const void* global, int bytes, bool valid);
void LandOwnCopies();
void InitBarrier(void* barrier, int arrivals);
// With `copies`, this thread's copies land when the phase is first waited for.
void Arrive(void* barrier, bool copies);
void WaitForPhase(void* barrier, int parity);

// Work that the thread has started, and that happens only when it is waited for.
void Defer(std::function<void()> work);
void RunDeferred(int keep_newest);

}  // namespace turnout::emulator
