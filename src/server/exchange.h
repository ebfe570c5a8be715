#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// The seam between HTTP and the routes. A handler runs on its connection's own thread and may block.
namespace tidepool::server {

// Whose form a route's errors take.
enum class Dialect : uint8_t { openai, anthropic };

// One request, already let in and read whole, and the way to answer it.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual const std::map<std::string, std::string>& query() const = 0;
  virtual const std::string& body() const = 0;

  // Either send() once, or begin_events() and then any number of events.
  virtual void send(int status, std::string_view content_type, std::string_view body) = 0;
  virtual void begin_events() = 0;
  // `name` may be empty; `data` is one line.
  virtual void send_event(std::string_view name, std::string_view data) = 0;

  // Whether the client has closed the connection or stopped reading. It does not wait. Sending to such a client does
  // nothing.
  virtual bool client_gone() = 0;

  // Adds to the request's line in the log. It must hold none of the client's text.
  virtual void note(std::string_view remark) = 0;
};

struct Route {
  std::string method;
  std::string path;  // a final * matches any rest
  Dialect dialect = Dialect::openai;
  std::function<void(Exchange&)> handle;
  bool needs_key = true;
};

}  // namespace tidepool::server
