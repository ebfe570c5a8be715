#pragma once

#include <string>
#include <vector>

#include "server/http/connection.h"
#include "server/proxy/upstream.h"
#include "service/options.h"

namespace tidepool::cli {

// The flags of `serve`.
struct Serving {
  service::Options service;
  server::HttpOptions http;
  server::Upstream upstream;
  double heartbeat_seconds = 5;
  std::vector<std::string> warm;  // texts, or files after an @
};

}  // namespace tidepool::cli
