#include "server/http/http_server.h"

#include <sys/eventfd.h>

#include <future>
#include <list>
#include <utility>

#include "base/log.h"

namespace tidepool::server {

// Threads that see a refusal through to a client that is still sending.
constexpr int kMostRefusals = 64;

HttpServer::HttpServer(HttpOptions options)
    : options_(std::move(options)), listener_(options_.host, options_.port), stopping_(eventfd(0, EFD_CLOEXEC)) {
  options_.access.hosts.push_back(options_.host);
}

void HttpServer::run(std::span<const Route> routes) {
  const Site site{options_, routes, stopping_.get(), aborted_};
  std::list<std::future<void>> connections;
  while (const std::optional<int> client = listener_.accept(stopping_.get())) {
    const auto socket = std::make_shared<Socket>(*client);
    connections.remove_if(
        [](const auto& each) { return each.wait_for(std::chrono::seconds(0)) == std::future_status::ready; });
    try {
      if (std::ssize(connections) < options_.max_connections + kMostRefusals) {
        const bool served = std::ssize(connections) < options_.max_connections;
        connections.push_back(std::async(std::launch::async, [own = socket, served, &site]() mutable {
          const std::shared_ptr<Socket> held = std::move(own);  // closes with the thread, not with its future
          if (served) return serve_connection(*held, site);
          refuse_connection(*held, site);
          held->finish();
        }));
        continue;
      }
    } catch (const std::system_error& error) {
      log_warning("no thread for a connection: {}", error.what());
    }
    refuse_connection(*socket, site);
  }
  listener_.close();
  log_info("stopping once the requests under way are answered; another signal cuts them short");
}

void HttpServer::stop() {
  aborted_ = stopped_.exchange(true);
  eventfd_write(stopping_.get(), 1);
}

}  // namespace tidepool::server
