#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/stopwatch.h"
#include "server/proxy/upstream.h"

namespace tidepool::server {

// One POST to the upstream, whose answer is read as server-sent events. It works only while it is polled, and dropping
// it closes the connection. It follows no redirect, so the key reaches no other host.
class EventClient {
 public:
  EventClient(const Upstream& upstream, std::string_view path, const std::string& body);
  EventClient(const EventClient&) = delete;
  ~EventClient();

  // Waits at most so long for more. Throws Refusal if the connection fails, or has been silent for too long.
  void poll(std::chrono::milliseconds wait);
  // Cuts that wait short, from any thread.
  void interrupt();

  // Whether the answer has begun, and is a stream of events.
  bool streaming() const;
  // The data of the next whole event.
  std::optional<std::string> take_event();
  bool closed() const { return closed_; }

  // Of an answer that is no stream, once it is closed.
  int status() const;
  const std::string& body() const { return unread_; }

 private:
  struct Handles;

  void cut_events();

  double timeout_seconds_;
  Stopwatch silence_;
  std::string unread_;
  std::string data_;  // of the event that is arriving
  std::deque<std::string> events_;
  bool closed_ = false;
  std::unique_ptr<Handles> curl_;
};

}  // namespace tidepool::server
