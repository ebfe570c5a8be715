#pragma once

#include <chrono>

#include "server/http/connection.h"
#include "server/proxy/upstream.h"

namespace tidepool::cli {

// How `serve` and `launch` listen.
struct Serving {
  server::HttpOptions http;
  server::Upstream upstream;
  double heartbeat_seconds = 5;

  std::chrono::milliseconds heartbeat() const {
    return std::chrono::milliseconds(static_cast<int>(1000 * heartbeat_seconds));
  }
};

}  // namespace tidepool::cli
