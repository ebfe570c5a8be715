#pragma once

#include <atomic>
#include <span>

#include "server/http/connection.h"

namespace tidepool::server {

// HTTP/1.1 with a thread for each request. Streams are few and long, and their handlers read best as plain loops.
class HttpServer {
 public:
  // Takes the port at once, so that a busy one is reported before any weights load. Throws Error.
  explicit HttpServer(HttpOptions options);

  // Serves until stop(), and then until the requests under way are answered.
  void run(std::span<const Route> routes);
  // The second call cuts those requests short. A signal handler may call it.
  void stop();
  // For a back end that has failed for good: requests get only a moment to tell their clients.
  void stop_soon();

  const std::string& url() const { return listener_.url(); }
  bool loopback() const { return listener_.loopback(); }

 private:
  HttpOptions options_;
  Listener listener_;
  Descriptor wake_;
  std::atomic<bool> stopped_ = false;
  std::atomic<Clock::time_point> cut_off_ = Clock::time_point::max();  // for the requests under way
};

}  // namespace tidepool::server
