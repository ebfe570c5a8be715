#pragma once

#include <condition_variable>
#include <mutex>
#include <stop_token>

#include "server/http/socket.h"

namespace tidepool::server {

// Bytes that requests share. None may take more than half of what is free, so large ones always leave room for smaller.
class ByteBudget {
 public:
  explicit ByteBudget(size_t bytes) : free_(bytes) {}

  // One request's part, which starts empty.
  class Share {
   public:
    explicit Share(ByteBudget& budget) : budget_(budget) {}
    Share(const Share&) = delete;
    ~Share() { shrink_to(0); }

    // Waits for room. False if there is none by the deadline, or the client leaves.
    bool take(size_t bytes, Clock::time_point deadline, const std::stop_token& client_left) {
      std::unique_lock lock(budget_.mutex_);
      if (!budget_.freed_.wait_until(lock, client_left, deadline, [&] { return bytes <= budget_.free_ / 2; }))
        return false;
      budget_.free_ -= bytes;
      bytes_ += bytes;
      return true;
    }

    void shrink_to(size_t bytes) {
      if (bytes >= bytes_) return;
      const std::lock_guard lock(budget_.mutex_);
      budget_.free_ += bytes_ - bytes;
      bytes_ = bytes;
      budget_.freed_.notify_all();
    }

   private:
    ByteBudget& budget_;
    size_t bytes_ = 0;
  };

 private:
  std::mutex mutex_;
  std::condition_variable_any freed_;
  size_t free_;
};

}  // namespace tidepool::server
