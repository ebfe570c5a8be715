#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>

namespace tidepool {

// How other threads tell the engine's that it may have something to do. Copies stand for the same one, and may outlive
// the engine. Publish the news first, and then signal.
class Wakeup {
 public:
  void signal() const {
    {
      const std::lock_guard lock(shared_->mutex);
      shared_->signalled = true;
    }
    shared_->changed.notify_one();
  }

  // Returns at once if there was a signal since it last returned.
  void wait() const {
    std::unique_lock lock(shared_->mutex);
    shared_->changed.wait(lock, [&] { return std::exchange(shared_->signalled, false); });
  }

 private:
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
    bool signalled = false;
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace tidepool
