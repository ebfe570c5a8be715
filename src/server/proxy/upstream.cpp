#include "server/proxy/upstream.h"

#include <algorithm>

#include "base/error.h"
#include "format/url.h"

namespace tidepool::server {

// Neither value is quoted back, since a secret may have been put in the wrong one.
Upstream checked(Upstream upstream) {
  const std::optional<HttpUrl> url = HttpUrl::parse(upstream.base.value());
  if (!url || url->has_extras)
    fail(
        "--prefill-upstream-base must be an HTTP address without a login or a query; write it like "
        "http://127.0.0.1:8080/v1");
  const std::string path = url->path.substr(0, url->path.find_last_not_of('/') + 1);
  upstream.base = url->origin + (path.empty() ? "/v1" : path);

  // A key that was read from a file often ends in a line break.
  upstream.key.erase(upstream.key.find_last_not_of(" \t\r\n") + 1);
  if (!std::ranges::all_of(upstream.key, [](char c) { return c > ' ' && c < '\x7f'; }))
    fail("the upstream key holds a space or a character that no header can; check it");
  return upstream;
}

}  // namespace tidepool::server
