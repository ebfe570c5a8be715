#include "server/http/http_server.h"

#include <sys/eventfd.h>

#include <utility>

#include "base/log.h"
#include "server/http/connection_set.h"

namespace tidepool::server {

HttpServer::HttpServer(HttpOptions options)
    : options_(std::move(options)), listener_(options_.host, options_.port), wake_(eventfd(0, EFD_CLOEXEC)) {
  options_.access.hosts.push_back(options_.host);
}

void HttpServer::run(std::span<const Route> routes) {
  Site site(options_, routes);
  ConnectionSet connections(site, listener_, wake_.get());
  while (!stopped_) connections.wait();
  connections.stop_accepting();
  log_info("stopping once the requests under way are answered; another signal cuts them short");
  while (connections.busy()) {
    if (Clock::now() >= cut_off_.load()) connections.abort();
    connections.wait();
  }
}

void HttpServer::stop() {
  if (stopped_.exchange(true)) cut_off_ = Clock::time_point::min();
  eventfd_write(wake_.get(), 1);
}

void HttpServer::stop_soon() {
  constexpr std::chrono::seconds kTimeToTellClients{2};
  cut_off_ = Clock::now() + kTimeToTellClients;
  stopped_ = true;
  eventfd_write(wake_.get(), 1);
}

}  // namespace tidepool::server
