#include "server/errors.h"

#include <fmt/core.h>

#include <array>

#include "server/field.h"

namespace tidepool::server {
namespace {

using service::Refusal;

const char* error_type(Dialect dialect, int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return dialect == Dialect::anthropic ? "request_too_large" : "invalid_request_error";
    case 429:
      return "rate_limit_error";
    default:
      return status < 500 ? "invalid_request_error" : dialect == Dialect::anthropic ? "api_error" : "server_error";
  }
}

Json error_json(Dialect dialect, int status, std::string_view message, const Json& field = {}, const Json& code = {}) {
  const char* type = error_type(dialect, status);
  if (dialect == Dialect::anthropic) return {{"type", "error"}, {"error", {{"type", type}, {"message", message}}}};
  return {{"error", {{"message", message}, {"type", type}, {"param", field}, {"code", code}}}};
}

// Clients compact their history only on these very words.
Json overflow_json(Dialect dialect, const Refusal& refusal) {
  const int most = refusal.context_length - 1;
  const std::string message =
      dialect == Dialect::anthropic
          ? fmt::format("prompt is too long: {} tokens > {} maximum", refusal.prompt_tokens, most)
          : fmt::format(
                "This model's maximum context length is {} tokens. However, your messages resulted in {} tokens.", most,
                refusal.prompt_tokens);
  return error_json(dialect, 400, message, "messages", "context_length_exceeded");
}

}  // namespace

int status_of(const Refusal& refusal) {
  constexpr std::array kStatuses = {400, 400, 429, 503, 500, 502, 504};  // by Refusal::Kind
  return kStatuses[static_cast<size_t>(refusal.kind)];
}

std::string reason_for_log(const Refusal& refusal) {
  constexpr std::array kReasons = {
      "the request is invalid",       "the prompt is too long", "the queue is full",
      "the server is shutting down",  "the reply failed",       "the upstream server failed",
      "the upstream server is silent"};  // by Refusal::Kind
  return refusal.reason.empty() ? kReasons[static_cast<size_t>(refusal.kind)] : refusal.reason;
}

std::string error_body(Dialect dialect, int status, std::string_view message) {
  return dump(error_json(dialect, status, message));
}

std::string refusal_body(Dialect dialect, const Refusal& refusal) {
  if (refusal.kind == Refusal::Kind::prompt_too_long) return dump(overflow_json(dialect, refusal));
  return dump(
      error_json(dialect, status_of(refusal), refusal.what(), refusal.field.empty() ? Json() : Json(refusal.field)));
}

}  // namespace tidepool::server
