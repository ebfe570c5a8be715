#include "server/http/connection.h"

#include <algorithm>
#include <boost/beast/core/buffers_to_string.hpp>
#include <boost/beast/http/chunk_encode.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <sstream>

#include "base/last_resort.h"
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
// The budgets, in bodies of the largest size. One of those is prepared at a time.
constexpr size_t kHeldBodies = 8;
constexpr size_t kPreparedBodies = 2;
constexpr std::chrono::minutes kLongestWaitForMemory{2};

size_t largest_body(const HttpOptions& options) {
  return std::clamp(options.max_body_bytes, HttpOptions().max_body_bytes, SIZE_MAX / kHeldBodies);
}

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
  bytes.exceptions(std::ios::badbit);  // or it would answer a lack of memory with part of the text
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
  // Without a thread of its own, it never waits for the client.
  HttpExchange(Connection& connection, Site& site, Load load, std::stop_token client_left)
      : socket_(connection.socket),
        unread_(connection.unread),
        header_deadline_(load == Load::no_thread ? Clock::now() : connection.deadline),
        site_(site),
        load_(load),
        client_left_(std::move(client_left)),
        patience_(load == Load::no_thread ? Clock::duration::zero() : site.options.patience()),
        held_(site.held),
        in_preparation_(site.in_preparation) {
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

  const std::map<std::string, std::string>& query() const override { return query_; }
  std::string take_body() override { return std::move(parser_.get().body()); }
  void end_preparation() override { in_preparation_.shrink_to(0); }
  bool client_gone() override { return client_left_.stop_requested() || socket_.gone(); }
  std::stop_token client_left() const override { return client_left_; }
  void note(std::string_view remark) override { notes_.append("; ").append(remark); }

  void send(int status, std::string_view content_type, std::string_view body) override {
    response_.content_length(body.size());
    send_head(status, content_type, parser_.get().method() == http::verb::head ? std::string_view() : body);
  }

  void begin_parts(std::string_view content_type) override {
    const bool chunked = parser_.get().version() >= kHttp11;
    keep_alive_ &= chunked;
    response_.chunked(chunked);
    response_.set("X-Accel-Buffering", "no");
    send_head(200, content_type, {});
    chunked_ = chunked;
  }

  void send_part(std::string_view part) override {
    if (!chunked_) return socket_.send(part, patience_);
    socket_.send(buffers_to_string(http::make_chunk(boost::asio::buffer(part.data(), part.size()))), patience_);
  }

 private:
  void reject(const Rejection& rejection) {
    const Dialect dialect = route_ != nullptr ? route_->dialect : Dialect::openai;
    note(rejection.message);
    send(rejection.status, "application/json", error_body(dialect, rejection.status, rejection.message));
  }

  std::string_view header(const char* name) const { return view_of(parser_.get()[name]); }

  // Without the query, which may hold a key.
  std::string path_for_log() const {
    return route_ != nullptr ? route_->path : path_.empty() ? "request" : printable(path_);
  }

  // Nothing is read of a body until its sender has been let in.
  void respond() {
    read_through(Part::header, header_deadline_);
    const bool known_path = find_route();
    if (load_ == Load::no_thread) throw Rejection{503, "the server has no thread for this request; try again soon"};
    if (load_ == Load::full && method() != "GET")
      throw Rejection{503, fmt::format("{} requests are under way; try again soon", site_.options.max_requests)};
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

    const size_t announced = parser_.chunked() ? site_.options.max_body_bytes : parser_.content_length().value_or(0);
    wait_for_memory(held_, announced);
    if (!header("Expect").empty()) socket_.send(serialized(Response(http::status::continue_, kHttp11)), patience_);
    read_through(Part::body, Clock::now() + patience_);
    held_.shrink_to(parser_.get().body().size());
    wait_for_memory(in_preparation_, parser_.get().body().size());
    keep_alive_ = parser_.get().keep_alive();
    route_->handle(*this);
  }

  void wait_for_memory(ByteBudget::Share& share, size_t bytes) const {
    if (!share.take(bytes, Clock::now() + kLongestWaitForMemory, client_left_))
      throw Rejection{503, "other large requests take all the memory for bodies; try again soon"};
  }

  void read_through(Part part, Clock::time_point deadline) {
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

  // The status line and the headers, and in the same packet what there is of the body.
  void send_head(int status, std::string_view content_type, std::string_view body) {
    response_.result(status);
    response_.keep_alive(keep_alive_);
    response_.set(http::field::content_type, std::string(content_type));
    response_.set(http::field::cache_control, "no-store");
    response_.set(http::field::x_frame_options, "DENY");
    response_.set("X-Content-Type-Options", "nosniff");
    if (status == 429 || status == 503) response_.set(http::field::retry_after, "1");
    socket_.send(serialized(response_).append(body), patience_);
    status_ = status;
  }

  Socket& socket_;
  std::string& unread_;
  Clock::time_point header_deadline_;
  const Site& site_;
  Load load_;
  std::stop_token client_left_;
  Clock::duration patience_;
  ByteBudget::Share held_;
  ByteBudget::Share in_preparation_;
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

Site::Site(const HttpOptions& http_options, std::span<const Route> all_routes)
    : options(http_options),
      routes(all_routes),
      held(kHeldBodies * largest_body(options)),
      in_preparation(kPreparedBodies * largest_body(options)) {}

// The parser refuses an empty line that ends in a bare line feed, and a first byte that begins no method.
bool Connection::has_headers() const {
  return unread.size() > kMaxHeaderBytes || unread.find("\n\r\n") != std::string::npos ||
         unread.find("\n\n") != std::string::npos || (!unread.empty() && (unread[0] < 'A' || unread[0] > 'Z'));
}

bool Connection::answer(Site& site, Load load, std::stop_token client_left) noexcept {
  try {
    if (HttpExchange(*this, site, load, std::move(client_left)).run()) {
      unread.shrink_to_fit();
      return true;
    }
    if (load != Load::no_thread) socket.finish();
  } catch (const std::exception&) {
    log_current_exception();
  }
  return false;
}

}  // namespace tidepool::server
