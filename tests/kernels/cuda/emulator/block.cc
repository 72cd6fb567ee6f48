#include "tests/kernels/cuda/emulator/block.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "absl/log/check.h"
#include "tests/kernels/cuda/emulator/guarded_memory.h"

// Saves the registers that the x86-64 ABI preserves, and moves to another stack. swapcontext makes a system
// call each time, and would be thirty times slower.
extern "C" void TurnoutSwitchStack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl TurnoutSwitchStack
TurnoutSwitchStack:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
  .popsection
)");

namespace turnout::emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;
constexpr int kMaxSharedBytes = 228 << 10;

struct Copy {
  void* to;
  const void* from;  // Null for zeros.
  int bytes;
};

void Land(std::vector<Copy>& copies) {
  for (const Copy& copy : copies) {
    if (copy.from == nullptr) {
      std::memset(copy.to, 0, copy.bytes);
    } else {
      std::memcpy(copy.to, copy.from, copy.bytes);
    }
  }
  copies.clear();
}

// Threads wait for `phase` to move on.
struct Meeting {
  int arrived = 0;
  uint32_t phase = 0;

  bool Arrive(int expected) {
    if (++arrived < expected) return false;
    arrived = 0;
    ++phase;
    return true;
  }
};

struct Fiber {
  void* stack_pointer = nullptr;
  bool done = false;
  const Meeting* awaited = nullptr;
  uint32_t awaited_phase = 0;
  std::vector<Copy> copies;
  std::vector<std::function<void()>> deferred;

  bool CanRun() const { return !done && (awaited == nullptr || awaited->phase != awaited_phase); }
};

struct Warp {
  Meeting meeting;
  std::array<void*, 32> operands;
  void (*operation)(void* const*);
};

struct PhaseBarrier {
  Meeting meeting;
  int arrivals = 0;
  std::vector<Copy> arriving;
  std::vector<Copy> complete;
};

struct Block {
  explicit Block(const BlockLaunch& launch)
      : launch(launch), fibers(launch.threads), warps(launch.threads / 32) {}

  const BlockLaunch& launch;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::map<void*, PhaseBarrier> barriers;
  char* shared = nullptr;
  Meeting all;
  bool flags[2] = {};  // Of SynchronizeBlock, by the parity of its phase.
  int thread = 0;
  void* scheduler_stack = nullptr;
};

// Kernels find their thread through built-in variables, so there is no argument to carry this.
thread_local Block* current = nullptr;

Fiber& OwnFiber() { return current->fibers[current->thread]; }

void Await(const Meeting& meeting) {
  Fiber& fiber = OwnFiber();
  fiber.awaited = &meeting;
  fiber.awaited_phase = meeting.phase;
  TurnoutSwitchStack(&fiber.stack_pointer, current->scheduler_stack);
}

void FiberMain() {
  current->launch.kernel();
  Fiber& fiber = OwnFiber();
  fiber.done = true;
  TurnoutSwitchStack(&fiber.stack_pointer, current->scheduler_stack);
}

// Runs each of a warp's lanes until it waits. Returns whether any could run.
bool Sweep(Block& block, int warp, int lane_flips) {
  bool ran = false;
  for (int lane = 0; lane < 32; ++lane) {
    block.thread = 32 * warp + (lane ^ lane_flips);
    Fiber& fiber = block.fibers[block.thread];
    if (!fiber.CanRun()) continue;
    fiber.awaited = nullptr;
    TurnoutSwitchStack(&block.scheduler_stack, fiber.stack_pointer);
    ran = true;
  }
  return ran;
}

}  // namespace

absl::Status RunBlock(const BlockLaunch& launch) {
  CHECK(launch.threads % 32 == 0 && launch.threads <= kMaxThreads && launch.shared_bytes <= kMaxSharedBytes);
  // The stride keeps the tops of the stacks in different cache sets.
  constexpr size_t kStride = kStackBytes + 320;
  thread_local const auto stacks = std::make_unique_for_overwrite<char[]>(kMaxThreads * kStride);
  thread_local const GuardedMemory shared(kMaxSharedBytes);
  Block block(launch);
  const int shared_bytes = (launch.shared_bytes + 1023) / 1024 * 1024;
  block.shared = shared.data() + kMaxSharedBytes - shared_bytes;
  std::memset(block.shared, kPoison, shared_bytes);
  for (int thread = 0; thread < launch.threads; ++thread) {
    void** top = reinterpret_cast<void**>(stacks.get() + (thread + 1) * kStride);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(&FiberMain);
    block.fibers[thread].stack_pointer = static_cast<void*>(top - 8);
  }

  current = &block;
  std::minstd_rand random(launch.seed);
  std::vector<int> warps(block.warps.size());
  std::iota(warps.begin(), warps.end(), 0);
  if (launch.order == Order::kBackward) std::ranges::reverse(warps);
  for (bool progress = true; progress;) {
    progress = false;
    const bool shuffled = launch.order == Order::kShuffled;
    if (shuffled) std::ranges::shuffle(warps, random);
    for (const int warp : warps) {
      const int lane_flips = shuffled ? random() % 32 : launch.order == Order::kBackward ? 31 : 0;
      while (Sweep(block, warp, lane_flips)) {
        progress = true;
        if (shuffled && random() % 16 == 0) break;
      }
    }
  }
  current = nullptr;
  if (!std::ranges::all_of(block.fibers, &Fiber::done))
    return absl::InternalError("a block's threads deadlocked");
  if (std::any_of(block.shared + launch.shared_bytes, block.shared + shared_bytes,
                  [](char c) { return c != kPoison; })) {
    return absl::InternalError("a block wrote past its shared memory");
  }
  return absl::OkStatus();
}

const BlockLaunch& CurrentLaunch() { return current->launch; }
int CurrentThread() { return current->thread; }
char* SharedBase() { return current->shared; }

bool SynchronizeBlock(bool flag) {
  Block& block = *current;
  const int parity = block.all.phase % 2;
  block.flags[parity] = flag || (block.all.arrived > 0 && block.flags[parity]);
  if (!block.all.Arrive(block.launch.threads)) Await(block.all);
  return block.flags[parity];
}

void InWarp(void* operands, void (*operation)(void* const* lanes)) {
  Warp& warp = current->warps[current->thread / 32];
  CHECK(warp.meeting.arrived == 0 || warp.operation == operation)
      << "a warp's lanes are at different operations";
  warp.operation = operation;
  warp.operands[current->thread % 32] = operands;
  if (warp.meeting.Arrive(32)) {
    operation(warp.operands.data());
  } else {
    Await(warp.meeting);
  }
}

void StartCopy(void* shared, const void* global, int bytes, bool valid) {
  const auto offset = static_cast<char*>(shared) - current->shared;
  CHECK(offset >= 0 && offset + bytes <= current->launch.shared_bytes);
  CHECK_EQ((offset | bytes | reinterpret_cast<intptr_t>(global)) % 16, 0);
  std::memset(shared, kPoison, bytes);
  OwnFiber().copies.push_back({shared, valid ? global : nullptr, bytes});
}

void LandOwnCopies() { Land(OwnFiber().copies); }

void InitBarrier(void* barrier, int arrivals) { current->barriers[barrier] = {.arrivals = arrivals}; }

void Arrive(void* barrier, bool copies) {
  PhaseBarrier& state = current->barriers.at(barrier);
  if (copies) {
    std::ranges::copy(OwnFiber().copies, std::back_inserter(state.arriving));
    OwnFiber().copies.clear();
  }
  if (state.meeting.Arrive(state.arrivals)) state.complete.swap(state.arriving);
}

void WaitForPhase(void* barrier, int parity) {
  PhaseBarrier& state = current->barriers.at(barrier);
  while (state.meeting.phase % 2 == parity) Await(state.meeting);
  Land(state.complete);
}

void Defer(std::function<void()> work) { OwnFiber().deferred.push_back(std::move(work)); }

void RunDeferred(int keep_newest) {
  auto& deferred = OwnFiber().deferred;
  for (; deferred.size() > keep_newest; deferred.erase(deferred.begin())) deferred.front()();
}

}  // namespace turnout::emulator
