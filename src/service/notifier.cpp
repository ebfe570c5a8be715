#include "service/notifier.h"

#include <utility>

namespace tidepool::service {

Notifier::~Notifier() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  asked_.notify_one();
  thread_.join();
}

void Notifier::wake(std::shared_ptr<std::condition_variable> sleeper) {
  {
    const std::lock_guard lock(mutex_);
    sleepers_.push_back(std::move(sleeper));
  }
  asked_.notify_one();
}

void Notifier::run() {
  for (bool last = false; !last;) {
    std::unique_lock lock(mutex_);
    asked_.wait(lock, [&] { return stopping_ || !sleepers_.empty(); });
    last = stopping_;
    const auto sleepers = std::exchange(sleepers_, {});
    lock.unlock();
    for (const auto& sleeper : sleepers) sleeper->notify_one();
  }
}

}  // namespace tidepool::service
