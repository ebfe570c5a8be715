#include "server/http/connection.h"

#include <algorithm>
#include <boost/beast/core/buffers_to_string.hpp>
#include <boost/beast/http/chunk_encode.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <sstream>

#include "base/log.h"
#include "base/memory_size.h"
#include "base/printable.h"
#include "base/stopwatch.h"
#include "server/errors.h"

namespace tidepool::server {
namespace {

namespace http = boost::beast::http;
using boost::beast::buffers_to_string;
using Response = http::response<http::empty_body>;  // its body is sent beside it

constexpr unsigned kHttp11 = 11;
constexpr uint32_t kMaxHeaderBytes = 32 << 10;
constexpr std::chrono::seconds kIdleTime{120};

template <typename View>
std::string_view view_of(View text) {
  return {text.data(), text.size()};
}

// Clients differ in whether a base URL ends in /v1.
std::string_view without_version(std::string_view path) {
  while (path.starts_with("/v1/")) path.remove_prefix(3);
  return path;
}

std::string serialized(const Response& response) {
  std::ostringstream bytes;
  bytes << response.base();
  return bytes.str();
}

enum class Part : uint8_t { header, body };

struct Rejection {
  int status;
  std::string message;  // for the log too, so of the client's text only the path
};

// One request and its answer.
class HttpExchange final : public Exchange {
 public:
  HttpExchange(Socket& socket, const Site& site, std::string& unread)
      : socket_(socket),
        site_(site),
        unread_(unread),
        patience_(
            std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(site.options.timeout_seconds))) {
    parser_.header_limit(kMaxHeaderBytes);
    parser_.body_limit(site.options.max_body_bytes);
  }

  // Returns whether the connection can take another.
  bool run() {
    const Stopwatch watch;
    try {
      respond();
    } catch (const Rejection& rejection) {
      reject(rejection);
    } catch (const std::exception& error) {
      log(LogLevel::error, printable(error.what(), 300));
      if (status_) return false;
      reject({500, "the server failed; its log says why"});
    }
    if (chunked_) socket_.send(buffers_to_string(http::make_chunk_last()), patience_);
    // Pages and probes ask all the time.
    if (status_ >= 400 || (route_ != nullptr && route_->method != "GET")) {
      log_info("{} {} in {:.2f} s{}", path_for_log(), status_ ? std::to_string(*status_) : "abandoned", watch.seconds(),
               notes_);
    }
    return keep_alive_ && status_ && !socket_.gone();
  }

  void reject(const Rejection& rejection) {
    const Dialect dialect = route_ != nullptr ? route_->dialect : Dialect::openai;
    note(rejection.message);
    send(rejection.status, "application/json", error_body(dialect, rejection.status, rejection.message));
  }

  const std::map<std::string, std::string>& query() const override { return query_; }
  const std::string& body() const override { return parser_.get().body(); }
  bool client_gone() override { return site_.aborted || socket_.gone(); }
  void note(std::string_view remark) override { notes_.append("; ").append(remark); }

  void send(int status, std::string_view content_type, std::string_view body) override {
    response_.content_length(body.size());
    std::string bytes = begin_response(status, content_type);
    if (parser_.get().method() != http::verb::head) bytes += body;
    socket_.send(bytes, patience_);
  }

  void begin_events() override {
    chunked_ = parser_.get().version() >= kHttp11;
    keep_alive_ &= chunked_;
    response_.chunked(chunked_);
    response_.set("X-Accel-Buffering", "no");
    socket_.send(begin_response(200, "text/event-stream"), patience_);
  }

  void send_event(std::string_view name, std::string_view data) override {
    const std::string event =
        name.empty() ? fmt::format("data: {}\n\n", data) : fmt::format("event: {}\ndata: {}\n\n", name, data);
    socket_.send(chunked_ ? buffers_to_string(http::make_chunk(boost::asio::buffer(event))) : event, patience_);
  }

 private:
  std::string_view header(const char* name) const { return view_of(parser_.get()[name]); }

  // Without the query, which may hold a key.
  std::string path_for_log() const {
    return route_ != nullptr ? route_->path : path_.empty() ? "request" : printable(path_);
  }

  // Nothing is read of a body until its sender has been let in.
  void respond() {
    read_through(Part::header);
    const bool known_path = find_route();
    const Access& access = site_.options.access;
    const Credentials credentials{header("Host"), header("Origin"), header("Authorization"), header("x-api-key")};
    if (!allows_host(access, credentials.host))
      throw Rejection{403, "this server does not answer to that host name; start it with --allow-host NAME"};
    if (!allows_origin(access, credentials))
      throw Rejection{403, "pages of that origin may not use this server; start it with --allow-origin ORIGIN"};
    if (!credentials.origin.empty()) {
      response_.set(http::field::access_control_allow_origin, std::string(credentials.origin));
      response_.set(http::field::vary, "Origin");
    }
    if (parser_.get().method() == http::verb::options) {
      response_.set(http::field::access_control_allow_methods, "GET, POST");
      response_.set(http::field::access_control_allow_headers,
                    parser_.get()[http::field::access_control_request_headers]);
      return send(200, "text/plain", "");
    }
    if ((route_ == nullptr || route_->needs_key) && !has_key(access, credentials))
      throw Rejection{401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or as x-api-key"};
    if (!known_path) throw Rejection{404, fmt::format("there is no route {}", path_for_log())};
    if (route_->method != method()) throw Rejection{405, fmt::format("{} takes {}", route_->path, route_->method)};

    if (!header("Expect").empty()) socket_.send(serialized(Response(http::status::continue_, kHttp11)), patience_);
    read_through(Part::body);
    keep_alive_ = parser_.get().keep_alive();
    route_->handle(*this);
  }

  void read_through(Part part) {
    const Clock::time_point deadline = Clock::now() + patience_;
    while (!(part == Part::body ? parser_.is_done() : parser_.is_header_done())) {
      boost::beast::error_code error = http::error::need_more;
      if (!unread_.empty()) unread_.erase(0, parser_.put(boost::asio::buffer(unread_), error = {}));
      if (error == http::error::body_limit) {
        find_route();
        throw Rejection{413, fmt::format("the body is larger than {} (--max-body)",
                                         format_memory_size(site_.options.max_body_bytes))};
      }
      if (error == http::error::header_limit || (!parser_.is_header_done() && unread_.size() > kMaxHeaderBytes))
        throw Rejection{431, fmt::format("the headers are larger than {}", format_memory_size(kMaxHeaderBytes))};
      if (error && error != http::error::need_more) throw Rejection{400, "this is not valid HTTP: " + error.message()};
      // Only the line that gives a chunk's size can pile up here.
      if (error && unread_.size() > kMaxHeaderBytes) throw Rejection{400, "a chunk's header is too long"};
      if (error && !socket_.receive(unread_, deadline))
        throw Rejection{408, fmt::format("the request did not arrive within {} s (--client-timeout)",
                                         site_.options.timeout_seconds)};
    }
  }

  std::string_view method() const {
    return parser_.get().method() == http::verb::head ? "GET" : view_of(parser_.get().method_string());
  }

  bool find_route() {
    std::string_view target = view_of(parser_.get().target());
    path_ = target.substr(0, target.find('?'));
    for (target.remove_prefix(path_.size()); !target.empty();) {
      const std::string_view pair = target.substr(1, target.find('&', 1) - 1);
      const std::string_view name = pair.substr(0, pair.find('='));
      query_.emplace(name, pair.substr(std::min(name.size() + 1, pair.size())));
      target.remove_prefix(pair.size() + 1);
    }
    if (path_.size() > 1 && path_.ends_with('/')) path_.pop_back();
    const std::string_view asked = without_version(path_);
    const auto found = std::ranges::find_if(site_.routes, [&](const Route& route) {
      const std::string_view own = without_version(route.path);
      return own.ends_with('*') ? asked.starts_with(own.substr(0, own.size() - 1)) : asked == own;
    });
    route_ = found != site_.routes.end() ? &*found : nullptr;
    return route_ != nullptr;
  }

  // The status line and the headers.
  std::string begin_response(int status, std::string_view content_type) {
    status_ = status;
    response_.result(status);
    response_.keep_alive(keep_alive_);
    response_.set(http::field::content_type, std::string(content_type));
    response_.set(http::field::cache_control, "no-store");
    response_.set(http::field::x_frame_options, "DENY");
    response_.set("X-Content-Type-Options", "nosniff");
    if (status == 429 || status == 503) response_.set(http::field::retry_after, "1");
    return serialized(response_);
  }

  Socket& socket_;
  const Site& site_;
  std::string& unread_;
  Clock::duration patience_;
  http::request_parser<http::string_body> parser_;
  const Route* route_ = nullptr;
  std::string path_;
  std::map<std::string, std::string> query_;
  Response response_;
  std::string notes_;
  std::optional<int> status_;  // once the answer has begun
  bool keep_alive_ = false;
  bool chunked_ = false;
};

}  // namespace

void serve_connection(Socket& socket, const Site& site) {
  std::string unread;
  Clock::time_point deadline =
      Clock::now() + std::chrono::milliseconds(static_cast<int>(1000 * site.options.timeout_seconds));
  for (; !unread.empty() || socket.receive(unread, deadline, site.stopping); deadline = Clock::now() + kIdleTime) {
    if (!HttpExchange(socket, site, unread).run()) return socket.finish();
  }
}

void refuse_connection(Socket& socket, const Site& site) {
  std::string unread;
  HttpExchange(socket, site, unread)
      .reject({503, fmt::format("all {} connections are in use; try again soon", site.options.max_connections)});
}

}  // namespace tidepool::server
