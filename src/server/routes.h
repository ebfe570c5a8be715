#pragma once

#include <chrono>
#include <vector>

#include "engine/service/service.h"
#include "server/exchange.h"

namespace tidepool::server {

// The routes that take or give text. `heartbeat` is the longest silence in a stream.
std::vector<Route> protocol_routes(service::Service& service, std::chrono::milliseconds heartbeat);

// The routes that describe the server.
std::vector<Route> status_routes(service::Service& service);

// The JSON of /props and of /v1/stats.
std::string props_text(service::Service& service);
std::string stats_text(service::Service& service);

}  // namespace tidepool::server
