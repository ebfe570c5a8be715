#include "cli/service_loader.h"

#include <utility>

#include "base/log.h"
#include "base/standard_streams.h"
#include "cli/commands.h"
#include "server/routes.h"
#include "text/text_file.h"

namespace tidepool::cli {
namespace {

void warm(service::Service& service, const std::string& text) {
  for (const service::Prompt& prompt : service.ways_to_warm(text)) {
    const auto stream = service.start(service::warming(prompt));
    while (!stream->ended()) stream->next(std::chrono::seconds(1));
    log_info("warmed   {} tokens", stream->prompt_tokens());
  }
}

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
  std::vector<std::string> warm_texts = arguments.serving.warm;
  for (std::string& text : warm_texts) {
    if (text.starts_with('@')) text = read_text_file(text.substr(1));
  }
  const Checkpoint checkpoint = Checkpoint::open(arguments.model, progress);
  PlannedModel planned = plan_model(checkpoint, arguments.settings, progress);
  // A bad card should show before the plan does.
  const service::Options options = service::with_defaults(arguments.serving.service, checkpoint);
  announce(planned);
  auto service =
      std::make_unique<service::Service>(checkpoint, std::move(planned.model), planned.plan, options, progress);
  log_info("device   {}", service->engine().device_name());
  for (const std::string& text : warm_texts) warm(*service, text);
  return service;
}

std::vector<server::Route> all_routes(service::Service& service, const Serving& serving) {
  std::vector<server::Route> routes = server::token_routes(service, heartbeat_of(serving));
  std::ranges::move(server::status_routes(service), std::back_inserter(routes));
  return with_protocols(std::move(routes), service, serving);
}

}  // namespace tidepool::cli
