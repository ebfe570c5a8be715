#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace tidepool {

// Threads that do what must not hold up the engine's. Tasks start in order. A task that finds no idle thread gets a
// new one, up to a limit, so that a long task delays no other.
class Workers {
 public:
  explicit Workers(size_t most_threads) : most_threads_(most_threads) {}
  // Waits for the tasks that have started, and drops the others.
  ~Workers();

  // The task must not throw. This does if there is no thread and none can be started.
  void post(std::function<void()> task);

 private:
  void run();

  size_t most_threads_;
  std::vector<std::thread> threads_;
  std::condition_variable posted_;

  std::mutex mutex_;  // guards the next three
  std::deque<std::function<void()>> tasks_;
  size_t running_ = 0;  // tasks
  bool stopping_ = false;
};

}  // namespace tidepool
