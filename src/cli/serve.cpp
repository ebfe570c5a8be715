#include <csignal>
#include <cstdlib>
#include <utility>

#include "base/log.h"
#include "base/printable.h"
#include "cli/commands.h"
#include "server/http/http_server.h"
#include "server/proxy/proxy.h"
#include "server/routes.h"

namespace tidepool::cli {
namespace {

// While it lives, SIGTERM and SIGINT stop the server in place of the process.
class StopOnSignal {
 public:
  StopOnSignal(server::HttpServer& http, service::CompletionBackend& service) {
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
  static inline service::CompletionBackend* service_ = nullptr;
};

std::string from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void answer_until_stopped(const Arguments& arguments, server::HttpServer& http, service::CompletionBackend& backend,
                          std::span<const server::Route> routes) {
  if (!http.loopback() && !arguments.serving.http.access.api_key)
    log_warning("anyone who can reach {} may use this server; set --api-key or TIDEPOOL_API_KEY", http.url());
  const StopOnSignal stopper(http, backend);
  const std::string page = backend.plan() != nullptr ? fmt::format("; see {}/status", http.url()) : "";
  print({arguments.json ? fmt::format(R"({{"url": "{}"}})", http.url())
                        : fmt::format("serving on {}{}", http.url(), page)});
  std::fflush(stdout);
  http.run(routes);
}

void serve_model(const Arguments& arguments) {
  server::HttpServer http(arguments.serving.http);
  const std::unique_ptr<service::Service> service = service::load(arguments, progress_for(arguments));
  // An engine that has failed stays so, and only an end lets a supervisor start another.
  service->engine().on_failure([&http] { http.stop_soon(); });
  answer_until_stopped(arguments, http, *service, server::model_routes(*service, arguments.serving.heartbeat()));
  if (!service->engine().healthy()) fail("the server has stopped because of the error above; start it again");
}

// No target is loaded, so MODEL is the scorer unless another is named.
void serve_proxy(const Arguments& arguments) {
  const server::Upstream upstream = server::checked(arguments.serving.upstream);
  Settings settings = arguments.settings;
  if (settings.compression.mode == Compression::off)
    fail("a proxy is there to compress; add --prefill-compression auto or always");
  if (!arguments.warm.empty()) fail("a proxy has no cache to warm; leave out --warm");
  server::HttpServer http(arguments.serving.http);

  settings.scorer = settings.scorer.value_or(arguments.model);
  Checkpoint::open(*settings.scorer, progress_for(arguments));  // any download shows its progress
  const DeviceOptions device = find_resources(settings).rooms.front().device;
  const ScorerPlan plan = plan_lone_scorer({}, settings, device);
  log_info("scorer   {}, compression {}, in {}", printable_path(plan.model), name_of(settings.compression.mode),
           format_memory_size(plan.memory.device_bytes()));
  log_info("upstream {}", upstream.base.value_or(""));
  server::Proxy proxy(upstream, settings.compression, plan, device, arguments.options, progress_for(arguments));
  answer_until_stopped(arguments, http, proxy, server::proxy_routes(proxy, arguments.serving.heartbeat()));
}

}  // namespace

int serve(const Arguments& arguments) {
  Arguments complete = arguments;
  std::optional<std::string>& key = complete.serving.http.access.api_key;
  if (const std::string given = from_environment("TIDEPOOL_API_KEY"); !key && !given.empty()) key = given;
  server::Upstream& upstream = complete.serving.upstream;
  if (!upstream.base && (upstream.model || !upstream.key.empty()))
    fail("there is no upstream server; name it with --prefill-upstream-base");
  if (upstream.key.empty()) upstream.key = from_environment("TIDEPOOL_UPSTREAM_KEY");
  (upstream.base ? serve_proxy : serve_model)(complete);
  return 0;
}

}  // namespace tidepool::cli
