#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace tidepool::disk {

// Threads that take tasks in the order given. They start with the first task. While none can be started, tasks are
// dropped, and their futures throw.
class TaskQueue {
 public:
  // `on_done` is called after each task, on its thread.
  TaskQueue(size_t threads, std::function<void()> on_done) : wanted_threads_(threads), on_done_(std::move(on_done)) {}
  // Finishes the tasks.
  ~TaskQueue();

  // The future need not be kept.
  template <typename Task>
  auto submit(Task task) {
    std::packaged_task<std::invoke_result_t<Task>()> packaged(std::move(task));
    auto result = packaged.get_future();
    push(std::packaged_task<void()>(std::move(packaged)));
    return result;
  }

 private:
  void push(std::packaged_task<void()> task);
  void work();

  size_t wanted_threads_;
  std::function<void()> on_done_;
  std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  std::deque<std::packaged_task<void()>> tasks_;
  std::vector<std::thread> threads_;
  bool stopping_ = false;
};

}  // namespace tidepool::disk
