#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Who may use the server. A web page can make a browser call any address, so it is not enough to listen on loopback.
namespace tidepool::server {

struct Access {
  std::optional<std::string> api_key;
  std::vector<std::string> origins;  // beside the server's own; * for all
  std::vector<std::string> hosts;    // beside localhost and addresses in digits; * for all
};

struct Credentials {
  std::string_view host;
  std::string_view origin;
  std::string_view authorization;
  std::string_view api_key;
};

bool allows_host(const Access& access, std::string_view host);
bool allows_origin(const Access& access, const Credentials& request);
bool has_key(const Access& access, const Credentials& request);

}  // namespace tidepool::server
