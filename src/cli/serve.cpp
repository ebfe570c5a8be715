#include <csignal>
#include <cstdlib>
#include <utility>

#include "base/log.h"
#include "cli/commands.h"
#include "server/http/http_server.h"
#include "server/routes.h"
#include "text/text_file.h"

namespace tidepool::cli {
namespace {

// While it lives, SIGTERM and SIGINT stop the server in place of the process.
class StopOnSignal {
 public:
  StopOnSignal(server::HttpServer& http, service::Service& service) {
    http_ = &http;
    service_ = &service;
    handle_with([](int /*signal*/) {
      service_->stop_accepting();
      http_->stop();
    });
  }
  StopOnSignal(const StopOnSignal&) = delete;
  ~StopOnSignal() { handle_with(SIG_DFL); }

 private:
  static void handle_with(void (*handler)(int)) {
    for (const int number : {SIGTERM, SIGINT}) std::signal(number, handler);
  }

  static inline server::HttpServer* http_ = nullptr;
  static inline service::Service* service_ = nullptr;
};

void warm(service::Service& service, const std::string& text) {
  for (const service::Prompt& prompt : service.ways_to_warm(text)) {
    const auto stream = service.start({.prompt = prompt, .max_tokens = 0, .exact_only = true});
    while (!stream->ended()) stream->next(std::chrono::seconds(1));
    log_info("warmed   {} tokens", stream->prompt_tokens());
  }
}

}  // namespace

int serve(const Arguments& arguments) {
  Serving serving = arguments.serving;
  std::optional<std::string>& key = serving.http.access.api_key;
  if (const char* given = std::getenv("TIDEPOOL_API_KEY"); !key && given != nullptr && *given != 0) key = given;
  for (std::string& text : serving.warm) {
    if (text.starts_with('@')) text = read_text_file(text.substr(1));
  }
  server::HttpServer http(serving.http);

  const Checkpoint checkpoint = Checkpoint::open(arguments.model, progress_for(arguments));
  PlannedModel planned = plan_model(checkpoint, arguments.settings, progress_for(arguments));
  serving.service = service::with_defaults(serving.service, checkpoint);  // a bad card should show before the plan does
  announce(planned);
  service::Service service(checkpoint, std::move(planned.model), planned.plan, serving.service,
                           progress_for(arguments));
  log_info("device   {}", service.engine().device_name());
  for (const std::string& text : serving.warm) warm(service, text);

  std::vector<server::Route> routes =
      server::protocol_routes(service, std::chrono::milliseconds(static_cast<int>(1000 * serving.heartbeat_seconds)));
  for (server::Route& route : server::status_routes(service)) routes.push_back(std::move(route));
  if (!http.loopback() && !key)
    log_warning("anyone who can reach {} may use this server; set --api-key or TIDEPOOL_API_KEY", http.url());
  const StopOnSignal stopper(http, service);
  print({arguments.json ? fmt::format(R"({{"url": "{}"}})", http.url())
                        : fmt::format("serving on {0}; see {0}/status", http.url())});
  std::fflush(stdout);
  http.run(routes);
  return 0;
}

}  // namespace tidepool::cli
