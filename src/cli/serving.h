#pragma once

#include "server/http/connection.h"
#include "server/proxy/upstream.h"

namespace tidepool::cli {

// The flags of `serve`.
struct Serving {
  server::HttpOptions http;
  server::Upstream upstream;
  double heartbeat_seconds = 5;
};

}  // namespace tidepool::cli
