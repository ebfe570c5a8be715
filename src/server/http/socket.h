#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "base/descriptor.h"

namespace tidepool::server {

using Clock = std::chrono::steady_clock;

// A client's connection. No call waits without a limit.
class Socket {
 public:
  explicit Socket(int descriptor);

  int descriptor() const { return descriptor_.get(); }

  // Appends what has come, if anything has. False at the end.
  bool receive_now(std::string& bytes);
  // Waits for something to come, and appends it. False if nothing does by the deadline, or at the end.
  bool receive(std::string& bytes, Clock::time_point deadline);
  // Gives the client up if it takes nothing for that long.
  void send(std::string_view bytes, Clock::duration patience);
  bool gone();
  // Closing with bytes unread would reset the connection, and could take the answer with it.
  void finish();

 private:
  bool wait(short events, Clock::time_point deadline);

  Descriptor descriptor_;
  bool gone_ = false;
};

class Listener {
 public:
  // Port 0 takes any. Throws Error.
  Listener(const std::string& host, int port);

  int descriptor() const { return descriptor_->get(); }
  // It does not wait. If it is empty, errno says why.
  std::optional<int> accept() const;
  void close() { descriptor_.reset(); }

  const std::string& url() const { return url_; }
  bool loopback() const { return loopback_; }

 private:
  std::optional<Descriptor> descriptor_;
  std::string url_;
  bool loopback_ = false;
};

}  // namespace tidepool::server
