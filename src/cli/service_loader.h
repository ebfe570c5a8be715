#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "server/exchange.h"
#include "service/service.h"

// From flags to a service and its routes, for `serve`, `launch` and programs that embed the engine.
namespace tidepool::cli {

// The arguments of `serve` with these flags, for a program that embeds the engine. This sets the log's threshold.
Arguments arguments_of_embedder(const std::string& model, std::vector<std::string> flags);

// Plans and loads the model of `serve`, and reads what it is to warm.
std::unique_ptr<service::Service> load_service(const Arguments& arguments, const Progress& progress);
std::vector<server::Route> all_routes(service::Service& service, const Serving& serving);
std::vector<server::Route> with_protocols(std::vector<server::Route> routes, service::CompletionBackend& backend,
                                          const Serving& serving);

}  // namespace tidepool::cli
