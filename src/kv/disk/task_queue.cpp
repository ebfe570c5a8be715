#include "kv/disk/task_queue.h"

#include <pthread.h>

#include <csignal>

namespace tidepool::disk {

TaskQueue::~TaskQueue() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void TaskQueue::push(std::packaged_task<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    try {
      tasks_.push_back(std::move(task));
      while (threads_.size() < wanted_threads_) threads_.emplace_back([this] { work(); });
    } catch (const std::exception&) {
      if (threads_.empty()) tasks_.clear();
    }
  }
  changed_.notify_one();
}

void TaskQueue::work() {
  // Under `ulimit -f` a write then fails, as on a full disk, instead of ending the process.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    std::packaged_task<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    task = {};  // lets go of what it borrowed, before anyone is told
    if (on_done_) on_done_();
  }
}

}  // namespace tidepool::disk
