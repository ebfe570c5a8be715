#include "server/protocols/common.h"
#include "server/routes.h"
#include "service/status_report.h"

namespace tidepool::server {
namespace {

using service::Service;

constexpr std::string_view kStatusPage =
#include "status_page.inc"
    ;

// It has the keys of both OpenAI's entry and Anthropic's.
Json model_json(const service::CompletionBackend& service, int64_t started) {
  Json entry = {{"id", service.model_name()},
                {"object", "model"},
                {"type", "model"},
                {"display_name", service.model_name()},
                {"created", started},
                {"created_at", "1970-01-01T00:00:00Z"},
                {"owned_by", "tidepool"},
                {"lifecycle", "active"}};
  for (const char* key : {"context_length", "max_context_length", "max_model_len"}) {
    if (const Plan* plan = service.plan()) entry[key] = plan->limits.kv.context;
  }
  return entry;
}

Json codex_model_json(const Service& service) {
  Json levels = Json::array();
  for (size_t i = 0; service.can_think() && i <= static_cast<size_t>(service::Effort::high); ++i) {
    levels.push_back(
        {{"effort", service::kEffortNames[i]},
         {"description", fmt::format("Up to {} tokens of thinking", *service.options().effort_tokens[i])}});
  }
  return {{"slug", service.model_name()},
          {"display_name", service.model_name()},
          {"description", "Served by Tidepool"},
          {"default_reasoning_level", service.can_think() ? Json("medium") : Json()},
          {"supported_reasoning_levels", levels},
          {"shell_type", "shell_command"},
          {"visibility", "list"},
          {"supported_in_api", true},
          {"priority", 0},
          {"base_instructions", "You are a coding agent. Use the tools to read, change and test the user's code."},
          {"context_window", service.context_length()},
          {"support_verbosity", false},
          {"supports_reasoning_summaries", service.can_think()},
          {"supports_parallel_tool_calls", true},
          {"truncation_policy", {{"mode", "tokens"}, {"limit", 10000}}},
          {"experimental_supported_tools", Json::array()},
          {"input_modalities", Json::array({"text"})}};
}

Json models_json(const service::CompletionBackend& service, int64_t started) {
  return {{"object", "list"},
          {"data", Json::array({model_json(service, started)})},
          {"has_more", false},
          {"first_id", service.model_name()},
          {"last_id", service.model_name()}};
}

Route json_route(const char* path, std::function<Json(const Exchange&)> describe) {
  const auto answer = [make = std::move(describe)](Exchange& exchange) {
    exchange.send(200, "application/json", dump(make(exchange)));
  };
  return {"GET", path, Dialect::openai, answer};
}

Route without_key(Route route) {
  route.needs_key = false;
  return route;
}

}  // namespace

std::vector<Route> status_routes(Service& service) {
  const auto health = [&service](Exchange& exchange) {
    const bool well = service.engine().healthy();
    exchange.send(well ? 200 : 503, "application/json", dump({{"status", well ? "ok" : "failed"}}));
  };
  const auto page = [](Exchange& exchange) { exchange.send(200, "text/html; charset=utf-8", kStatusPage); };
  const int64_t started = unix_time();
  return {
      without_key({"GET", "/", Dialect::openai, health}),
      without_key({"GET", "/health", Dialect::openai, health}),
      without_key({"GET", "/status", Dialect::openai, page}),
      json_route(
          "/v1/models",
          [&service, started](const Exchange& exchange) {
            const bool codex = exchange.query().contains("client_version");
            return codex ? Json{{"models", Json::array({codex_model_json(service)})}} : models_json(service, started);
          }),
      json_route("/v1/models/*", [&service, started](const Exchange&) { return model_json(service, started); }),
      json_route("/props", [&service](const Exchange&) { return service::props_json(service); }),
      json_route("/v1/stats",
                 [&service](const Exchange& exchange) {
                   return service::stats_json(service.engine().status(exchange.query().contains("residency")));
                 }),
      {"GET", "/metrics", Dialect::openai, [&service](Exchange& exchange) {
         exchange.send(200, "text/plain; version=0.0.4", service::metrics_text(service));
       }}};
}

std::vector<Route> proxy_status_routes(const service::CompletionBackend& proxy) {
  const auto health = [](const Exchange&) { return Json{{"status", "ok"}}; };
  const int64_t started = unix_time();
  return {without_key(json_route("/", health)), without_key(json_route("/health", health)),
          json_route("/v1/models", [&proxy, started](const Exchange&) { return models_json(proxy, started); }),
          json_route("/v1/models/*", [&proxy, started](const Exchange&) { return model_json(proxy, started); })};
}

}  // namespace tidepool::server
