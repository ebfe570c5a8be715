#pragma once

#include <atomic>
#include <span>

#include "server/exchange.h"
#include "server/http/guard.h"
#include "server/http/socket.h"

namespace tidepool::server {

struct HttpOptions {
  std::string host = "127.0.0.1";
  int port = 8000;
  Access access;
  size_t max_body_bytes = size_t{32} << 20;
  double timeout_seconds = 30;  // for the headers, for the body, and for a client to take some of its answer
  int max_connections = 512;
};

// What all connections of a server have in common.
struct Site {
  const HttpOptions& options;
  std::span<const Route> routes;
  int stopping;                      // a descriptor that becomes readable when the server stops
  const std::atomic<bool>& aborted;  // every client then counts as gone
};

// Answers requests until the client leaves or errs, or the server stops.
void serve_connection(Socket& socket, const Site& site);
void refuse_connection(Socket& socket, const Site& site);

}  // namespace tidepool::server
