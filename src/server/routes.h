#pragma once

#include <chrono>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "server/exchange.h"
#include "service/service.h"

namespace tidepool::server {

// OpenAI's and Anthropic's. `heartbeat` is the longest silence in a stream.
std::vector<Route> protocol_routes(service::CompletionBackend& service, std::chrono::milliseconds heartbeat);
// Those that need the model's own tokens.
std::vector<Route> token_routes(service::Service& service, std::chrono::milliseconds heartbeat);

// The routes that describe the server.
std::vector<Route> status_routes(service::Service& service);
// What a proxy can offer of those.
std::vector<Route> proxy_status_routes(const service::CompletionBackend& proxy);

// The JSON of /props and of /v1/stats.
std::string props_text(service::Service& service);
std::string stats_text(service::Service& service);
// The part that the command line's reports share.
nlohmann::ordered_json memory_json(const MemoryUse& memory);

}  // namespace tidepool::server
