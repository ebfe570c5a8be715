#include "server/http/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "base/printable.h"

namespace tidepool::server {
namespace {

using namespace std::chrono_literals;

void switch_on(int descriptor, int level, int option) {
  const int on = 1;
  setsockopt(descriptor, level, option, &on, sizeof on);
}

}  // namespace

Socket::Socket(int descriptor) : descriptor_(descriptor) { switch_on(descriptor, IPPROTO_TCP, TCP_NODELAY); }

bool Socket::wait(short events, Clock::time_point deadline) {
  pollfd watched{.fd = descriptor_.get(), .events = events};
  int ready = 0;
  do {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    ready = poll(&watched, 1, static_cast<int>(std::max<int64_t>(0, left.count())));
  } while (ready < 0 && errno == EINTR);
  return watched.revents != 0;
}

bool Socket::receive_now(std::string& bytes) {
  std::array<char, 1 << 16> block;
  const ssize_t count = recv(descriptor_.get(), block.data(), block.size(), MSG_DONTWAIT);
  if (count > 0) bytes.append(block.data(), count);
  gone_ |= count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
  return !gone_;
}

bool Socket::receive(std::string& bytes, Clock::time_point deadline) {
  const size_t before = bytes.size();
  while (bytes.size() == before) {
    if (gone_ || Clock::now() >= deadline || !wait(POLLIN, deadline) || !receive_now(bytes)) return false;
  }
  return true;
}

void Socket::send(std::string_view bytes, Clock::duration patience) {
  while (!gone_ && !bytes.empty()) {
    const ssize_t count = ::send(descriptor_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else {
      gone_ = (errno != EAGAIN && errno != EINTR) || !wait(POLLOUT, Clock::now() + patience);
    }
  }
}

bool Socket::gone() { return gone_ = gone_ || wait(POLLRDHUP, Clock::now()); }

void Socket::finish() {
  shutdown(descriptor_.get(), SHUT_WR);
  const Clock::time_point deadline = Clock::now() + 2s;
  for (std::string unwanted; receive(unwanted, deadline);) unwanted.clear();
}

Listener::Listener(const std::string& host, int port) {
  const addrinfo wanted{.ai_flags = AI_PASSIVE | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found); error != 0)
    fail("cannot listen on '{}': {}; give --host an address of this machine", printable(host), gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  const int descriptor =
      descriptor_.emplace(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)).get();
  switch_on(descriptor, SOL_SOCKET, SO_REUSEADDR);
  if (bind(descriptor, found->ai_addr, found->ai_addrlen) != 0 || listen(descriptor, SOMAXCONN) != 0)
    fail("cannot listen on {} port {}: {}; choose another --port or --host", printable(host), port, errno_text());

  std::array<char, NI_MAXHOST> address{};
  std::array<char, NI_MAXSERV> service{};
  getsockname(descriptor, found->ai_addr, &found->ai_addrlen);
  getnameinfo(found->ai_addr, found->ai_addrlen, address.data(), address.size(), service.data(), service.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  const std::string_view digits = address.data();
  loopback_ = digits.starts_with("127.") || digits == "::1";
  url_ = found->ai_family == AF_INET6 ? fmt::format("http://[{}]:{}", digits, service.data())
                                      : fmt::format("http://{}:{}", digits, service.data());
}

std::optional<int> Listener::accept() const {
  const int client = accept4(descriptor_->get(), nullptr, nullptr, SOCK_CLOEXEC);
  return client >= 0 ? std::optional(client) : std::nullopt;
}

}  // namespace tidepool::server
