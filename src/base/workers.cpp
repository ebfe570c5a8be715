#include "base/workers.h"

#include <utility>

namespace tidepool {

Workers::~Workers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::post(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    if (running_ + tasks_.size() >= threads_.size() && threads_.size() < most_threads_) {
      try {
        threads_.emplace_back([this] { run(); });
      } catch (const std::exception&) {
        if (threads_.empty()) throw;
      }
    }
    tasks_.push_back(std::move(task));
  }
  posted_.notify_one();
}

void Workers::run() {
  for (std::unique_lock lock(mutex_);; --running_) {
    posted_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
    if (stopping_) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    ++running_;
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }
}

}  // namespace tidepool
