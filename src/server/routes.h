#pragma once

#include <chrono>
#include <vector>

#include "server/exchange.h"
#include "service/service.h"

namespace tidepool::server {

// All that a server of a loaded model answers, and all that a proxy does. `heartbeat` is the longest silence in a
// stream.
std::vector<Route> model_routes(service::Service& service, std::chrono::milliseconds heartbeat);
std::vector<Route> proxy_routes(service::CompletionBackend& proxy, std::chrono::milliseconds heartbeat);

// Their parts: OpenAI's and Anthropic's.
std::vector<Route> protocol_routes(service::CompletionBackend& service, std::chrono::milliseconds heartbeat);
// Those that need the model's own tokens.
std::vector<Route> token_routes(service::Service& service, std::chrono::milliseconds heartbeat);

// The routes that describe the server.
std::vector<Route> status_routes(service::Service& service);
// What a proxy can offer of those.
std::vector<Route> proxy_status_routes(const service::CompletionBackend& proxy);

}  // namespace tidepool::server
