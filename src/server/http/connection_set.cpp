#include "server/http/connection_set.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace tidepool::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kKeepAliveTime = 120s;
constexpr auto kSweepInterval = 1000ms;
constexpr auto kPauseWithoutDescriptors = 50ms;
constexpr int kSpareThreads = 64;  // beyond the limit on requests, for probes and refusals
constexpr rlim_t kMostIdle = 4096;

// The disk cache and the requests under way need descriptors too.
size_t most_idle_connections() {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  return std::min(kMostIdle, descriptors.rlim_cur / 4 * 3);
}

}  // namespace

ConnectionSet::ConnectionSet(Site& site, Listener& listener, int wake)
    : site_(site),
      listener_(&listener),
      wake_(wake),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      most_idle_(most_idle_connections()) {
  if (!watch(EPOLL_CTL_ADD, listener.descriptor(), EPOLLIN, listener_) || !watch(EPOLL_CTL_ADD, wake, EPOLLIN, &wake_))
    fail("cannot wait for connections: {}; raise the limit on open files", errno_text());
}

bool ConnectionSet::watch(int operation, int descriptor, uint32_t events, void* owner) const {
  epoll_event event{.events = events, .data = {.ptr = owner}};
  return epoll_ctl(epoll_.get(), operation, descriptor, &event) == 0;
}

// One event at a time, since dealing with one may close the connection of the next.
void ConnectionSet::wait() {
  constexpr int kForever = -1;
  epoll_event event{};
  const bool has_deadlines = !idle_.empty() || listener_ == nullptr;
  if (epoll_wait(epoll_.get(), &event, 1, has_deadlines ? static_cast<int>(kSweepInterval.count()) : kForever) == 1) {
    if (event.data.ptr == &wake_) {
      collect_answered();
    } else if (event.data.ptr == listener_) {
      accept();
    } else if (auto& client = *static_cast<Client*>(event.data.ptr); client.state == Client::State::idle) {
      receive(client);
    } else {
      client.thread.request_stop();
    }
  }
  if (Clock::now() >= next_sweep_) time_out();
}

void ConnectionSet::accept() {
  const std::optional<int> descriptor = listener_->accept();
  const bool out_of_descriptors = !descriptor && (errno == EMFILE || errno == ENFILE);
  if (out_of_descriptors && idle_.empty()) std::this_thread::sleep_for(kPauseWithoutDescriptors);
  if (!idle_.empty() && (out_of_descriptors || idle_.size() >= most_idle_)) idle_.pop_front();
  if (!descriptor) return;
  try {
    idle_.emplace_back(*descriptor);
  } catch (const std::bad_alloc&) {
    close(*descriptor);
    return log_warning("no memory for a connection");
  }
  Client& client = idle_.back();
  client.place = std::prev(idle_.end());
  client.connection.deadline = Clock::now() + site_.options.patience();
  if (!watch(EPOLL_CTL_ADD, *descriptor, EPOLLIN, &client)) idle_.pop_back();
}

void ConnectionSet::receive(Client& client) {
  Connection& connection = client.connection;
  if (connection.unread.empty()) connection.deadline = Clock::now() + site_.options.patience();
  try {
    if (connection.socket.receive_now(connection.unread)) {
      if (connection.has_headers()) begin_request(client);
      return;
    }
  } catch (const std::bad_alloc&) {
    log_warning("no memory for a request");
  }
  idle_.erase(client.place);
}

// It may close the connection.
void ConnectionSet::begin_request(Client& client) {
  const int most = site_.options.max_requests;
  try {
    if (std::ssize(busy_) < most + kSpareThreads) {
      const Load load = std::ssize(busy_) < most ? Load::normal : Load::full;
      watch(EPOLL_CTL_MOD, client.connection.socket.descriptor(), EPOLLRDHUP | EPOLLONESHOT, &client);
      client.state = Client::State::busy;
      client.thread = std::jthread([this, &client, load](std::stop_token client_left) {
        const bool reusable = client.connection.answer(site_, load, std::move(client_left));
        client.state = reusable ? Client::State::reusable : Client::State::spent;
        eventfd_write(wake_, 1);
      });
      return busy_.splice(busy_.end(), idle_, client.place);
    }
  } catch (const std::exception& error) {
    log_warning("no thread for a request: {}", error.what());
  }
  client.connection.answer(site_, Load::no_thread, {});
  idle_.erase(client.place);
}

void ConnectionSet::collect_answered() {
  eventfd_t count = 0;
  eventfd_read(wake_, &count);
  for (auto next = busy_.begin(); next != busy_.end();) {
    Client& client = *next++;
    if (client.state == Client::State::busy) continue;
    client.thread.join();
    Connection& connection = client.connection;
    if (client.state == Client::State::spent || listener_ == nullptr) {
      busy_.erase(client.place);
      continue;
    }
    client.state = Client::State::idle;
    idle_.splice(idle_.end(), busy_, client.place);
    connection.deadline = Clock::now() + (connection.unread.empty() ? kKeepAliveTime : site_.options.patience());
    watch(EPOLL_CTL_MOD, connection.socket.descriptor(), EPOLLIN, &client);
    if (connection.has_headers()) begin_request(client);
  }
}

// A client that has begun a request is told that it came too slowly.
void ConnectionSet::time_out() {
  const Clock::time_point now = Clock::now();
  next_sweep_ = now + kSweepInterval;
  for (auto next = idle_.begin(); next != idle_.end();) {
    Client& client = *next++;
    if (client.connection.deadline > now) continue;
    if (client.connection.unread.empty()) {
      idle_.erase(client.place);
    } else {
      begin_request(client);
    }
  }
}

void ConnectionSet::stop_accepting() {
  listener_->close();
  listener_ = nullptr;
  idle_.clear();
}

void ConnectionSet::abort() {
  for (Client& client : busy_) client.thread.request_stop();
}

}  // namespace tidepool::server
