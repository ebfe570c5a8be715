#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <map>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

// The seam between HTTP and the routes. A handler runs on a thread of its own and may block.
namespace tidepool::server {

// Whose form a route's errors take.
enum class Dialect : uint8_t { openai, anthropic };

// One request, already let in and read whole, and the way to answer it.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual const std::map<std::string, std::string>& query() const = 0;
  // Once.
  virtual std::string take_body() = 0;
  // Says that the body has been parsed, rendered and tokenized. Other large ones wait until then, or until the end.
  virtual void end_preparation() = 0;

  // Either send() once, or begin_parts() and then any number of parts, none of them empty.
  virtual void send(int status, std::string_view content_type, std::string_view body) = 0;
  virtual void begin_parts(std::string_view content_type) = 0;
  virtual void send_part(std::string_view part) = 0;

  // Server-sent events are such parts. `name` may be empty; `data` is one line.
  void begin_events() { begin_parts("text/event-stream"); }
  void send_event(std::string_view name, std::string_view data) {
    send_part(name.empty() ? fmt::format("data: {}\n\n", data) : fmt::format("event: {}\ndata: {}\n\n", name, data));
  }

  // Whether the client has closed the connection or stopped reading. It does not wait. Sending to such a client does
  // nothing.
  virtual bool client_gone() = 0;
  // For a handler that waits: it is stopped when the client closes the connection.
  virtual std::stop_token client_left() const = 0;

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
