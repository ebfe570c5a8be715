#include "server/http/guard.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>

#include <algorithm>

#include "base/ascii.h"
#include "base/digest.h"

namespace tidepool::server {
namespace {

bool same_but_for_case(std::string_view a, std::string_view b) { return ascii_lower(a) == ascii_lower(b); }

bool listed(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::any_of(names,
                             [&](const std::string& each) { return each == "*" || same_but_for_case(each, name); });
}

// The time taken says nothing of how much matched.
bool same_secret(std::string_view a, std::string_view b) {
  const Digest first = sha256({std::as_bytes(std::span(a))});
  const Digest second = sha256({std::as_bytes(std::span(b))});
  return CRYPTO_memcmp(first.data(), second.data(), first.size()) == 0;
}

}  // namespace

// Someone else's name can be made to point here, but an address in digits cannot.
bool allows_host(const Access& access, std::string_view host) {
  const bool bracketed = host.starts_with('[');
  const std::string name(bracketed ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':')));
  in6_addr address{};
  return name.empty() || inet_pton(bracketed ? AF_INET6 : AF_INET, name.c_str(), &address) == 1 ||
         same_but_for_case(name, "localhost") || listed(access.hosts, name);
}

bool allows_origin(const Access& access, const Credentials& request) {
  const size_t scheme = request.origin.find("://");
  const bool own =
      scheme != std::string_view::npos && same_but_for_case(request.origin.substr(scheme + 3), request.host);
  return request.origin.empty() || own || listed(access.origins, request.origin);
}

bool has_key(const Access& access, const Credentials& request) {
  constexpr std::string_view kBearer = "Bearer ";
  if (!access.api_key) return true;
  const bool bearer = same_but_for_case(request.authorization.substr(0, kBearer.size()), kBearer);
  return (bearer && same_secret(request.authorization.substr(kBearer.size()), *access.api_key)) ||
         same_secret(request.api_key, *access.api_key);
}

}  // namespace tidepool::server
