#pragma once

#include <optional>
#include <string>

namespace tidepool {

struct HttpUrl {
  bool is_https = false;
  std::string origin;       // the scheme, the host, and the port unless it is the scheme's own
  std::string path;         // percent-encoded, and "/" at the least
  bool has_extras = false;  // a login, a query or a fragment

  // Nothing unless it is a well-formed URL that begins with http:// or https://.
  static std::optional<HttpUrl> parse(const std::string& text);
};

// Slashes stay. `path` begins with one.
std::string percent_encode_path(const std::string& path);
std::string percent_decode(const std::string& text);

}  // namespace tidepool
