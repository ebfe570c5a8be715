#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace tidepool::service {

// Wakes threads on behalf of the engine's. Waking one takes up to 30 microseconds in a virtual machine, during which
// the device would stand idle, and a step has a token for each of many streams.
class Notifier {
 public:
  Notifier() : thread_([this] { run(); }) {}
  ~Notifier();

  // Notifies it soon.
  void wake(std::shared_ptr<std::condition_variable> sleeper);

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable asked_;
  std::vector<std::shared_ptr<std::condition_variable>> sleepers_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tidepool::service
