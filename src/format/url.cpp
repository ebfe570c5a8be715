#include "format/url.h"

#include <curl/curl.h>

#include <memory>

#include "base/error.h"

namespace tidepool {
namespace {

using CurlText = std::unique_ptr<char, void (*)(void*)>;

class CurlUrl {
 public:
  CurlUrl() { TIDEPOOL_ASSERT(url_ != nullptr); }

  bool set(CURLUPart part, const std::string& text, unsigned flags = 0) {
    return curl_url_set(url_.get(), part, text.c_str(), flags) == CURLUE_OK;
  }

  std::optional<std::string> get(CURLUPart part, unsigned flags = 0) const {
    char* text = nullptr;
    if (curl_url_get(url_.get(), part, &text, flags) != CURLUE_OK) return std::nullopt;
    return CurlText(text, curl_free).get();
  }

 private:
  std::unique_ptr<CURLU, void (*)(CURLU*)> url_{curl_url(), curl_url_cleanup};
};

}  // namespace

std::optional<HttpUrl> HttpUrl::parse(const std::string& text) {
  CurlUrl url;
  if (!url.set(CURLUPART_URL, text)) return std::nullopt;
  const std::string scheme = url.get(CURLUPART_SCHEME).value_or("");
  if (scheme != "http" && scheme != "https") return std::nullopt;
  const std::optional<std::string> port = url.get(CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
  return HttpUrl{
      .is_https = scheme == "https",
      .origin = fmt::format("{}://{}{}", scheme, url.get(CURLUPART_HOST).value_or(""), port ? ':' + *port : ""),
      .path = url.get(CURLUPART_PATH).value_or("/"),
      .has_extras = url.get(CURLUPART_USER) || url.get(CURLUPART_QUERY) || url.get(CURLUPART_FRAGMENT),
  };
}

std::string percent_encode_path(const std::string& path) {
  CurlUrl url;
  if (!url.set(CURLUPART_PATH, path, CURLU_URLENCODE)) fail("a path of {} bytes is too long for a URL", path.size());
  return url.get(CURLUPART_PATH).value_or("/");
}

std::string percent_decode(const std::string& text) {
  int size = 0;
  const CurlText decoded(curl_easy_unescape(nullptr, text.c_str(), static_cast<int>(text.size()), &size), curl_free);
  TIDEPOOL_ASSERT(decoded != nullptr);
  return {decoded.get(), static_cast<size_t>(size)};
}

}  // namespace tidepool
