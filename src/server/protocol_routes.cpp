#include <array>

#include "server/protocols/common.h"
#include "server/routes.h"
#include "text/text_stream.h"

namespace tidepool::server {
namespace {

using namespace service;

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
  const int most = refusal.window - 1;
  const std::string message =
      dialect == Dialect::anthropic
          ? fmt::format("prompt is too long: {} tokens > {} maximum", refusal.prompt_tokens, most)
          : fmt::format(
                "This model's maximum context length is {} tokens. However, your messages resulted in {} tokens.", most,
                refusal.prompt_tokens);
  return error_json(dialect, 400, message, "messages", "context_length_exceeded");
}

int status_of(const Refusal& refusal) {
  constexpr std::array kStatuses = {400, 400, 429, 503, 500, 502, 504};  // by Refusal::Kind
  return kStatuses[static_cast<size_t>(refusal.kind)];
}

void tokenize(const Service& service, const Call& call) {
  const Field& body = call.body;
  const Specials specials = body["parse_special"].flag() == true ? Specials::parse : Specials::as_text;
  const std::vector<Token> tokens =
      body["messages"].present() ? service.prompt_tokens(read_openai_chat(body))
                                 : service.tokenizer().encode((body["prompt"] | body["content"]).text(), specials);
  call.answer({{"tokens", tokens}, {"count", tokens.size()}, {"max_model_len", service.window()}});
}

void detokenize(const Service& service, const Call& call) {
  const Tokenizer& tokenizer = service.tokenizer();
  std::string text;
  for (const Field& token : call.body["tokens"].required().items())
    text += tokenizer.piece(*token.required().integer(0, tokenizer.size() - 1));
  if (tokenizer.adds_leading_space() && text.starts_with(' ')) text.erase(0, 1);
  call.answer({{"content", text}, {"prompt", text}});
}

class WarmWriter final : public ReplyWriter {
 public:
  using ReplyWriter::ReplyWriter;

 private:
  void begin() override {}
  void keep_alive() override { send("", {{"status", "reading"}}); }
  void fail_stream(const Refusal& refusal) override {
    call_.exchange.send_event("", refusal_body(Dialect::openai, refusal));
  }

  void take(const Event& event) override {
    if (const auto* finished = std::get_if<Finished>(&event.what)) cached_tokens_ += finished->reply.cached_tokens;
  }

  Json end() override {
    Json result = {{"status", "warmed"}, {"prompt_tokens", prompt_tokens_}, {"cached_tokens", cached_tokens_}};
    send("", result);
    return result;
  }

  int cached_tokens_ = 0;
};

void warm(const Service& service, const Call& call) {
  const Field& body = call.body;
  WarmWriter writer(call);
  const std::vector<Prompt> prompts = body["messages"].present() ? std::vector<Prompt>{read_openai_chat(body)}
                                      : body["prompt"].present() ? std::vector<Prompt>{RawText{body["prompt"].text()}}
                                                                 : service.ways_to_warm(body["text"].text());
  std::vector<Query> queries;
  for (const Prompt& prompt : prompts)
    queries.emplace_back(warming(prompt)).cache_salt = body["cache_salt"].text_or("");
  writer.relay(std::move(queries));
}

Route json_route(Answerer& service, std::chrono::milliseconds heartbeat, const char* path, Dialect dialect,
                 std::function<void(const Call&)> handle) {
  return {"POST", path, dialect, [=, &service, answer = std::move(handle)](Exchange& exchange) {
            try {
              const Json body = parse_body(exchange.body());
              answer({service, exchange, Field(body), heartbeat});
            } catch (const Refusal& refusal) {
              exchange.send(status_of(refusal), "application/json", refusal_body(dialect, refusal));
            }
          }};
}

}  // namespace

std::string error_body(Dialect dialect, int status, std::string_view message) {
  return dump(error_json(dialect, status, message));
}

std::string refusal_body(Dialect dialect, const Refusal& refusal) {
  if (refusal.kind == Refusal::Kind::prompt_too_long) return dump(overflow_json(dialect, refusal));
  return dump(
      error_json(dialect, status_of(refusal), refusal.what(), refusal.field.empty() ? Json() : Json(refusal.field)));
}

std::vector<Route> protocol_routes(Answerer& service, std::chrono::milliseconds heartbeat) {
  return {json_route(service, heartbeat, "/v1/chat/completions", Dialect::openai, chat_completions),
          json_route(service, heartbeat, "/v1/completions", Dialect::openai, completions),
          json_route(service, heartbeat, "/v1/responses", Dialect::openai, responses),
          json_route(service, heartbeat, "/v1/messages", Dialect::anthropic, messages),
          json_route(service, heartbeat, "/v1/messages/count_tokens", Dialect::anthropic, count_tokens)};
}

std::vector<Route> token_routes(Service& service, std::chrono::milliseconds heartbeat) {
  const auto route = [&](const char* path, void (*handle)(const Service&, const Call&)) {
    return json_route(service, heartbeat, path, Dialect::openai,
                      [&service, handle](const Call& call) { handle(service, call); });
  };
  return {route("/tokenize", tokenize), route("/detokenize", detokenize), route("/v1/warm", warm)};
}

}  // namespace tidepool::server
