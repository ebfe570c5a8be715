#pragma once

#include <span>
#include <stop_token>

#include "server/exchange.h"
#include "server/http/byte_budget.h"
#include "server/http/guard.h"
#include "server/http/socket.h"

namespace tidepool::server {

struct HttpOptions {
  std::string host = "127.0.0.1";
  int port = 8000;
  Access access;
  size_t max_body_bytes = size_t{32} << 20;
  double timeout_seconds = 30;  // for the headers, for the body, and for a client to take some of its answer
  int max_requests = 512;       // under way at once

  Clock::duration patience() const {
    return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(timeout_seconds));
  }
};

// What all connections of a server have in common.
struct Site {
  Site(const HttpOptions& http_options, std::span<const Route> all_routes);

  const HttpOptions& options;
  std::span<const Route> routes;
  // Both count bytes of bodies. Parsing, rendering and tokenizing one takes many times its size, but not for long.
  ByteBudget held;
  ByteBudget in_preparation;
};

// Whether a server has room for a request.
enum class Load : uint8_t {
  normal,
  full,       // it answers only GET, which costs next to nothing
  no_thread,  // it refuses at once
};

// A client, and what it has sent beyond the requests that have been answered.
struct Connection {
  explicit Connection(int descriptor) : socket(descriptor) {}

  // Whether a request can be answered or refused without waiting for more of its headers.
  bool has_headers() const;
  // Answers one request, and returns whether the connection can take another.
  bool answer(Site& site, Load load, std::stop_token client_left) noexcept;

  Socket socket;
  std::string unread;
  Clock::time_point deadline;  // for the next request's headers
};

}  // namespace tidepool::server
