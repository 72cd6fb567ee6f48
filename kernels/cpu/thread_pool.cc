#include "kernels/cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <fstream>

#include "hwy/cache_control.h"
#include "kernels/numerics.h"

namespace turnout::cpu {
namespace {

// Waking a sleeper takes tens of microseconds, so a thread stays awake for as long as the pause between two
// steps. For most of that time it offers its core to any other thread that wants one.
constexpr std::chrono::microseconds kSpinTime{30};
constexpr std::chrono::microseconds kYieldTime{1000};

template <typename T, typename Predicate>
T Await(const std::atomic<T>& word, Predicate ready) {
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    T value;
    for (int spin = 0; spin < 32; ++spin) {
      value = word.load(std::memory_order_acquire);
      if (ready(value)) return value;
      hwy::Pause();
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kYieldTime) {
      word.wait(value);
    } else if (waited > kSpinTime) {
      std::this_thread::yield();
    }
  }
}

}  // namespace

int AvailableCores(const std::filesystem::path& cgroup) {
  cpu_set_t set;
  const int64_t cores =
      sched_getaffinity(0, sizeof(set), &set) == 0 ? CPU_COUNT(&set) : std::thread::hardware_concurrency();
  // Version 2 has both numbers in one file and version 1 has one in each. With no limit, the quota is "max"
  // or -1.
  int64_t quota = 0;
  int period = 0;
  if (!(std::ifstream(cgroup / "cpu.max") >> quota >> period)) {
    std::ifstream(cgroup / "cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup / "cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::min(cores, CeilDiv(quota, period)) : cores;
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { Work(thread); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++loops_;
  loops_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(int items, Task task) {
  if (items <= 1 || workers_.empty()) {
    for (int item = 0; item < items; ++item) task(item, 0);
    return;
  }
  task_ = &task;
  unfinished_.store(items, std::memory_order_relaxed);
  const auto boundary = [&](int64_t thread) {
    return static_cast<int32_t>(CeilDiv(items * thread, threads()));
  };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].unclaimed.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  ++loops_;
  loops_.notify_all();
  Drain(0);
  Await(unfinished_, [](int unfinished) { return unfinished == 0; });
}

ThreadPool::Range ThreadPool::Claim(int owner, int thread) {
  std::atomic<Range>& unclaimed = shares_[owner].unclaimed;
  Range all = unclaimed.load(std::memory_order_relaxed);
  while (all.begin < all.end) {
    // A thief takes a short run: long enough to prefetch along, short enough that it cannot finish far
    // behind.
    const bool own = owner == thread;
    const int cut = own ? all.begin + 1 : all.end - std::clamp((all.end - all.begin) / (2 * threads()), 1, 8);
    const Range front{all.begin, cut};
    const Range back{cut, all.end};
    if (unclaimed.compare_exchange_weak(all, own ? back : front, std::memory_order_acquire)) {
      return own ? front : back;
    }
  }
  return {};
}

void ThreadPool::Drain(int thread) {
  int finished = 0;
  for (int i = 0; i < threads(); ++i) {
    const int owner = (thread + i) % threads();
    for (Range range = Claim(owner, thread); range.begin < range.end; range = Claim(owner, thread)) {
      for (int item = range.begin; item < range.end; ++item) (*task_)(item, thread);
      finished += range.end - range.begin;
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

void ThreadPool::Work(int thread) {
  uint32_t seen = 0;
  while (true) {
    seen = Await(loops_, [seen](uint32_t loops) { return loops != seen; });
    if (stopping_) return;
    Drain(thread);
  }
}

}  // namespace turnout::cpu
