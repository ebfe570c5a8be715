#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "format/hub/settings.h"

namespace tidepool {

// The hub did not answer, broke off or is overloaded: trying again may help.
class NetworkError : public Error {
 public:
  using Error::Error;
};

// The hub has asked for a pause that was not taken, so another try must not come soon.
class RateLimited : public NetworkError {
 public:
  using NetworkError::NetworkError;
};

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  // names in lower case

  // Empty if there is none.
  std::string header(const std::string& name) const;
};

// Requests to the hub, by unescaped path. They follow redirects and wait as Retry-After says. Only the endpoint's own
// host and port see the token.
class HttpClient {
 public:
  // Takes the body of a successful response piece by piece, and empty pieces while it stalls. It may throw.
  using Sink = std::function<void(const HttpResponse&, std::string_view bytes)>;

  explicit HttpClient(HubSettings settings);

  // Stops at a redirect that describes the file it leads to.
  HttpResponse head(const std::string& path);

  // The server answers 206 if it starts at `offset`, and 200 if it sends the whole.
  HttpResponse get(const std::string& path, uint64_t offset, const Sink& sink);

 private:
  // Without a sink, only the headers are asked for.
  HttpResponse follow(const std::string& path, uint64_t offset, const Sink& sink);
  HttpResponse request_patiently(const std::string& url, uint64_t offset, const Sink& sink);
  HttpResponse request(const std::string& url, uint64_t offset, const Sink& sink);

  HubSettings settings_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace tidepool
