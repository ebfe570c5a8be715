#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <latch>
#include <vector>

namespace tidepool {
namespace {

TEST(ThreadPoolTest, RunsEachTaskOnceAndShowsItsWrites) {
  for (const int threads : {0, 1, 2, 5}) {
    ThreadPool pool(threads);
    for (int loop = 0; loop < 500; ++loop) {
      const int tasks = loop % 13;
      std::vector<int> runs(tasks);
      pool.for_each(tasks, [&](int task, int /*thread*/) { ++runs[task]; });
      ASSERT_EQ(runs, std::vector<int>(tasks, 1));
    }
  }
}

TEST(ThreadPoolTest, ConcurrentTasksHaveDistinctThreadNumbers) {
  constexpr int kThreads = 3;
  ThreadPool pool(kThreads);
  ASSERT_EQ(pool.size(), kThreads);
  std::array<std::atomic<int>, kThreads> uses{};
  std::latch all_running(kThreads);
  pool.for_each(kThreads, [&](int /*task*/, int thread) {
    ++uses.at(thread);
    all_running.arrive_and_wait();
  });
  for (const auto& count : uses) EXPECT_EQ(count, 1);
}

TEST(ThreadPoolTest, ATaskThatThrowsFailsItsOwnLoopOnly) {
  constexpr int kThreads = 3;
  ThreadPool pool(kThreads);
  for (int thrower = 0; thrower < kThreads; ++thrower) {
    std::latch all_running(kThreads);
    const auto body = [&](int /*task*/, int thread) {
      all_running.arrive_and_wait();
      if (thread == thrower) throw std::bad_alloc();
    };
    EXPECT_THROW(pool.for_each(kThreads, body), std::bad_alloc);
    EXPECT_NO_THROW(pool.for_each(kThreads, [](int /*task*/, int /*thread*/) {}));
  }
}

}  // namespace
}  // namespace tidepool
