#include "format/hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>

#include "base/ascii.h"
#include "base/log.h"
#include "base/printable.h"
#include "format/url.h"

namespace tidepool {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kConnectSeconds = 10;
constexpr long kStallSeconds = 60;
constexpr int kMostPauses = 5;
constexpr curl_off_t kLongestPauseSeconds = 600;  // the hub counts requests over five minutes
constexpr std::chrono::milliseconds kTick{100};

// Empty for what is no HTTP URL.
std::string origin(const std::string& url) { return HttpUrl::parse(url).value_or(HttpUrl()).origin; }

// What libcurl's callbacks work on. No exception may pass through them.
struct Transfer {
  CURL* curl;
  const HttpClient::Sink& sink;
  HttpResponse response;
  std::exception_ptr exception;

  // curl_easy_header() would do, but Ubuntu 22.04 has libcurl 7.81, and it came with 7.83.
  void add_header(std::string_view line) {
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    response.status = static_cast<int>(status);
    if (line.starts_with("HTTP/")) response.headers.clear();  // those were a proxy's
    const size_t colon = line.find(':');
    if (colon == std::string_view::npos) return;
    const std::string name = ascii_lower(line.substr(0, colon));
    std::string value(line.substr(colon + 1));
    value.erase(value.find_last_not_of(" \t\r\n") + 1);
    response.headers[name] = value.erase(0, value.find_first_not_of(" \t"));
  }

  bool deliver(std::string_view bytes) noexcept {
    try {
      if (sink && !exception && (bytes.empty() || response.status == 200 || response.status == 206))
        sink(response, bytes);
    } catch (...) {
      exception = std::current_exception();
    }
    return !exception;
  }
};

size_t on_header(char* data, size_t /*one*/, size_t size, void* transfer) {
  static_cast<Transfer*>(transfer)->add_header({data, size});
  return size;
}

size_t on_body(char* data, size_t /*one*/, size_t size, void* transfer) {
  return static_cast<Transfer*>(transfer)->deliver({data, size}) ? size : 0;
}

int on_tick(void* transfer, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return static_cast<Transfer*>(transfer)->deliver({}) ? 0 : 1;
}

[[noreturn]] void fail_transfer(const std::string& url, CURLcode code) {
  const bool certificate = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  throw NetworkError(fmt::format("cannot download from {}: {}; {}", printable(origin(url)), curl_easy_strerror(code),
                                 certificate ? "set CURL_CA_BUNDLE to a file with its certificate authority"
                                             : "check the connection and try again, which resumes"));
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string() : found->second;
}

HttpClient::HttpClient(HubSettings settings)
    : settings_(std::move(settings)), curl_(curl_easy_init(), curl_easy_cleanup) {
  TIDEPOOL_ASSERT(curl_ != nullptr);
}

HttpResponse HttpClient::head(const std::string& path) { return follow(path, 0, {}); }

HttpResponse HttpClient::get(const std::string& path, uint64_t offset, const Sink& sink) {
  return follow(path, offset, sink);
}

HttpResponse HttpClient::follow(const std::string& path, uint64_t offset, const Sink& sink) {
  std::string url = settings_.endpoint + percent_encode_path(path);
  for (int redirects = 0; redirects < kMaxRedirects; ++redirects) {
    HttpResponse response = request_patiently(url, offset, sink);
    if (response.status == 429 || response.status >= 500)
      throw NetworkError(fmt::format("{} answered HTTP {}; try again later", printable(origin(url)), response.status));
    const char* location = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &location);
    if (location == nullptr || (!sink && response.headers.contains("x-linked-size"))) return response;
    const std::optional<HttpUrl> next = HttpUrl::parse(location);
    if (!next || (!next->is_https && origin(url).starts_with("https:")))
      fail("{} redirects to '{}', which is not HTTPS; check HF_ENDPOINT", printable(origin(url)), printable(location));
    url = location;
  }
  fail("{} redirects without end; check HF_ENDPOINT", printable(settings_.endpoint));
}

HttpResponse HttpClient::request_patiently(const std::string& url, uint64_t offset, const Sink& sink) {
  for (int pauses = 0;; ++pauses) {
    HttpResponse response = request(url, offset, sink);
    if ((response.status != 429 && response.status != 503) || !response.headers.contains("retry-after"))
      return response;
    curl_off_t seconds = 0;  // the header may also be a date
    curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &seconds);
    seconds = std::max<curl_off_t>(seconds, 0);
    const std::string answer = fmt::format("{} answered HTTP {}", printable(origin(url)), response.status);
    if (pauses == kMostPauses || seconds > kLongestPauseSeconds)
      throw RateLimited(fmt::format("{}; try again in {} s, or set HF_TOKEN for a higher limit", answer, seconds));
    log_warning("{}; waiting {} s, as it asks", answer, seconds);
    for (auto waited = kTick * 0; waited <= std::chrono::seconds(seconds); waited += kTick) {
      std::this_thread::sleep_for(kTick);
      if (sink) sink(response, {});
    }
  }
}

HttpResponse HttpClient::request(const std::string& url, uint64_t offset, const Sink& sink) {
  CURL* curl = curl_.get();
  Transfer transfer{curl, sink};
  curl_easy_reset(curl);  // keeps the connections
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "tidepool");
  curl_easy_setopt(curl, CURLOPT_NOBODY, sink ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, long{CURL_MAX_READ_SIZE});
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (offset > 0) curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
  if (!settings_.ca_bundle.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, settings_.ca_bundle.c_str());
  if (!settings_.token.empty() && origin(url) == origin(settings_.endpoint)) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  }
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);  // closing a connection would report to `transfer`
  if (transfer.exception) std::rethrow_exception(transfer.exception);
  if (code != CURLE_OK) fail_transfer(url, code);
  return transfer.response;
}

}  // namespace tidepool
