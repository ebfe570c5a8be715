#pragma once

#include <optional>
#include <string>

namespace tidepool::server {

// The OpenAI-style server that answers for a proxy.
struct Upstream {
  std::optional<std::string> base;
  std::string key;  // it goes into one header and nowhere else
  std::optional<std::string> model;
  double timeout_seconds = 600;  // of silence
};

// Throws if it cannot be used. The base comes back without a last slash, and with /v1 if it had no path.
Upstream checked(Upstream upstream);

}  // namespace tidepool::server
