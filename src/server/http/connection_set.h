#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "server/http/connection.h"

namespace tidepool::server {

// A server's connections, all watched by the one thread that calls this. A connection has a thread of its own only from
// the end of a request's headers to the end of the answer, so an idle one costs just its descriptor.
class ConnectionSet {
 public:
  // `wake` is an eventfd. Writing to it makes wait() return.
  ConnectionSet(Site& site, Listener& listener, int wake);

  // Waits for something to happen, and deals with it. After stop_accepting() it waits a second at most.
  void wait();
  bool busy() const { return !busy_.empty(); }

  // Closes the listener and the idle connections, and from now on each one that becomes idle.
  void stop_accepting();
  // Has every request under way take its client for gone.
  void abort();

 private:
  struct Client;
  using Clients = std::list<Client>;

  struct Client {
    enum class State : uint8_t { idle, busy, reusable, spent };

    explicit Client(int descriptor) : connection(descriptor) {}

    Connection connection;
    Clients::iterator place;
    std::atomic<State> state = State::idle;  // its thread sets the last two
    std::jthread thread;                     // a stop request tells it that the client has left
  };

  bool watch(int operation, int descriptor, uint32_t events, void* owner) const;
  void accept();
  void receive(Client& client);
  void begin_request(Client& client);
  void collect_answered();
  void time_out();

  Site& site_;
  Listener* listener_;  // null once it is closed
  int wake_;
  Descriptor epoll_;
  size_t most_idle_;
  Clock::time_point next_sweep_;
  Clients idle_;  // the longest idle first
  Clients busy_;
};

}  // namespace tidepool::server
