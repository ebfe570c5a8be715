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

}  // namespace
}  // namespace tidepool
