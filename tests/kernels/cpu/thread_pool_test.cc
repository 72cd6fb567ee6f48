#include "kernels/cpu/thread_pool.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <latch>
#include <random>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace turnout::cpu {
namespace {

TEST(ThreadPoolTest, RunsEachItemOnceOnAThreadOfItsOwn) {
  for (const int threads : {1, 2, 3, 4 * AvailableCores()}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<int>> busy(threads);
    std::mt19937 random(threads);
    for (int loop = 0; loop < 2000; ++loop) {
      std::vector<int> calls(random() % 100);
      pool.Run(calls.size(), [&](int item, int thread) {
        calls[item] += ++busy.at(thread);
        --busy[thread];
      });
      ASSERT_EQ(std::ranges::count(calls, 1), calls.size()) << threads << " threads, loop " << loop;
    }
  }
}

TEST(ThreadPoolTest, SleepersWakeForTheNextLoop) {
  constexpr int kThreads = 3;
  ThreadPool pool(kThreads);
  for (int loop = 0; loop < 3; ++loop) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::latch all_running(kThreads);
    std::vector<int> threads(kThreads);
    pool.Run(kThreads, [&](int item, int thread) {
      threads[item] = thread;
      all_running.arrive_and_wait();
      // Long enough for the caller to fall asleep too.
      if (thread != 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    });
    std::ranges::sort(threads);
    EXPECT_EQ(threads, (std::vector<int>{0, 1, 2}));
  }
}

TEST(ThreadPoolTest, OthersTakeTheShareOfAStalledThread) {
  constexpr int kItems = 50;
  ThreadPool pool(2);
  std::latch others_done(kItems - 1);
  std::vector<int> threads(kItems);
  pool.Run(kItems, [&](int item, int thread) {
    threads[item] = thread;
    item == 0 ? others_done.wait() : others_done.count_down();
  });
  EXPECT_NE(threads[0], threads[1]);
}

TEST(AvailableCoresTest, StaysWithinAContainersQuota) {
  const auto cgroup = std::filesystem::path(testing::TempDir()) / ("cgroup_" + std::to_string(getpid()));
  std::filesystem::create_directories(cgroup / "cpu");
  const int all = AvailableCores(cgroup);
  const auto cores_with = [&](const char* file, const char* text) {
    std::ofstream(cgroup / file) << text;
    return AvailableCores(cgroup);
  };
  EXPECT_EQ(cores_with("cpu.max", "50000 100000\n"), 1);
  EXPECT_EQ(cores_with("cpu.max", "150000 100000\n"), std::min(all, 2));
  EXPECT_EQ(cores_with("cpu.max", "max 100000\n"), all);
  EXPECT_EQ(cores_with("cpu/cpu.cfs_period_us", "100000\n"), all);
  EXPECT_EQ(cores_with("cpu/cpu.cfs_quota_us", "100000\n"), 1);
  EXPECT_EQ(cores_with("cpu/cpu.cfs_quota_us", "-1\n"), all);
  std::filesystem::remove_all(cgroup);
}

}  // namespace
}  // namespace turnout::cpu
