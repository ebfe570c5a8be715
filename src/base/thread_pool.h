#pragma once

#include <memory>

namespace tidepool {

// Threads that share out loops. They spin briefly between loops, since a decode step runs hundreds, and then sleep.
class ThreadPool {
 public:
  // The calling thread counts as one. Zero takes one for each physical core that this process may use.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  static int resolve_size(int threads);
  int size() const;

  // Calls body(task, thread) for each task in [0, tasks), in any order, and returns when all are done. If a task
  // throws, so does this, once no task is running. Each thread begins with an equal run of tasks and then helps the
  // others, so loops that number their tasks alike find their data in the same core's cache.
  template <typename Body>
  void for_each(int tasks, const Body& body) {
    run(tasks, &body,
        [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); });
  }

 private:
  struct Shared;

  void run(int tasks, const void* body, void (*call)(const void*, int, int));

  std::unique_ptr<Shared> shared_;
};

}  // namespace tidepool
