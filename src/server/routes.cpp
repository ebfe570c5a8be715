#include "server/routes.h"

#include <algorithm>
#include <iterator>

namespace tidepool::server {

std::vector<Route> model_routes(service::Service& service, std::chrono::milliseconds heartbeat) {
  std::vector<Route> routes = token_routes(service, heartbeat);
  std::ranges::move(status_routes(service), std::back_inserter(routes));
  std::ranges::move(protocol_routes(service, heartbeat), std::back_inserter(routes));
  return routes;
}

std::vector<Route> proxy_routes(service::CompletionBackend& proxy, std::chrono::milliseconds heartbeat) {
  std::vector<Route> routes = proxy_status_routes(proxy);
  std::ranges::move(protocol_routes(proxy, heartbeat), std::back_inserter(routes));
  return routes;
}

}  // namespace tidepool::server
