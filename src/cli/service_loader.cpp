#include "cli/service_loader.h"

#include <utility>

#include "base/log.h"
#include "base/standard_streams.h"
#include "cli/commands.h"
#include "server/routes.h"

namespace tidepool::cli {
namespace {

std::chrono::milliseconds heartbeat_of(const Serving& serving) {
  return std::chrono::milliseconds(static_cast<int>(1000 * serving.heartbeat_seconds));
}

}  // namespace

std::vector<server::Route> with_protocols(std::vector<server::Route> routes, service::CompletionBackend& backend,
                                          const Serving& serving) {
  std::ranges::move(server::protocol_routes(backend, heartbeat_of(serving)), std::back_inserter(routes));
  return routes;
}

Arguments arguments_of_embedder(const std::string& model, std::vector<std::string> flags) {
  fill_closed_standard_streams();
  flags.insert(flags.begin(), "serve");
  flags.insert(flags.end(), {"--", model});
  std::optional<Arguments> arguments = parse_arguments(std::move(flags));
  if (!arguments) fail("help is not a setting; leave it out");
  set_log_threshold(arguments->quiet ? LogLevel::warning : LogLevel::info);
  for (const std::string& note : arguments->notes) log_warning("{}", note);
  return std::move(*arguments);
}

std::unique_ptr<service::Service> load_service(const Arguments& arguments, const Progress& progress) {
  if (arguments.serving.upstream.base) fail("only tidepool serve can be a proxy; leave out --prefill-upstream-base");
  return service::load(arguments, progress);
}

std::vector<server::Route> all_routes(service::Service& service, const Serving& serving) {
  std::vector<server::Route> routes = server::token_routes(service, heartbeat_of(serving));
  std::ranges::move(server::status_routes(service), std::back_inserter(routes));
  return with_protocols(std::move(routes), service, serving);
}

}  // namespace tidepool::cli
