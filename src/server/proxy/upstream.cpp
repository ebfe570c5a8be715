#include "server/proxy/upstream.h"

#include <algorithm>

#include "base/error.h"

namespace tidepool::server {

// Neither value is quoted back, since a secret may have been put in the wrong one.
Upstream checked(Upstream upstream) {
  const auto is_plain = [](std::string_view text) {
    return std::ranges::all_of(text, [](char c) { return c > ' ' && c < '\x7f'; });
  };
  std::string& base = upstream.base.value();
  base.erase(base.find_last_not_of('/') + 1);
  const bool http = base.starts_with("http://") || base.starts_with("https://");
  if (!http || !is_plain(base) || base.find_first_of("@?#") != std::string::npos)
    fail(
        "--prefill-upstream-base must be an HTTP address without a login or a query; write it like "
        "http://127.0.0.1:8080/v1");
  if (base.find('/', base.find("//") + 2) == std::string::npos) base += "/v1";

  // A key that was read from a file often ends in a line break.
  upstream.key.erase(upstream.key.find_last_not_of(" \t\r\n") + 1);
  if (!is_plain(upstream.key)) fail("the upstream key holds a space or a character that no header can; check it");
  return upstream;
}

}  // namespace tidepool::server
