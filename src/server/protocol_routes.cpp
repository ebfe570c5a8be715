#include <fmt/format.h>

#include "server/protocols/reply_writer.h"
#include "server/routes.h"

namespace tidepool::server {
namespace {

using namespace service;

constexpr size_t kTokensInAPart = 1 << 14;
constexpr size_t kMostDetokenizedBytes = size_t{32} << 20;

// The answer goes out in parts: as one JSON value it would take sixteen bytes a token, and its text seven more.
void tokenize(const Service& service, const Call& call) {
  const Field& body = call.body;
  const Specials specials = body["parse_special"].flag() == true ? Specials::parse : Specials::as_text;
  const std::vector<Token> tokens =
      body["messages"].present() ? service.prompt_tokens(read_openai_chat(body))
                                 : service.tokenizer().encode((body["prompt"] | body["content"]).text(), specials);
  if (tokens.size() <= kTokensInAPart)
    return call.answer({{"tokens", tokens}, {"count", tokens.size()}, {"max_model_len", service.context_length()}});
  call.exchange.begin_parts("application/json");
  for (size_t at = 0; at < tokens.size() && !call.exchange.client_gone(); at += kTokensInAPart) {
    const std::span part = std::span(tokens).subspan(at, std::min(kTokensInAPart, tokens.size() - at));
    call.exchange.send_part(fmt::format("{}{}", at == 0 ? R"({"tokens":[)" : ",", fmt::join(part, ",")));
  }
  call.exchange.send_part(fmt::format(R"(],"count":{},"max_model_len":{}}})", tokens.size(), service.context_length()));
}

void detokenize(const Service& service, const Call& call) {
  const Tokenizer& tokenizer = service.tokenizer();
  const Field tokens = call.body["tokens"];
  std::string text;
  for (const Token token : tokens.integers(0, tokenizer.size() - 1)) {
    text += tokenizer.piece(token);
    if (text.size() > kMostDetokenizedBytes)
      tokens.refuse(fmt::format("spell more than {} MiB; send fewer at a time", kMostDetokenizedBytes >> 20));
  }
  if (tokenizer.adds_leading_space() && text.starts_with(' ')) text.erase(0, 1);
  call.answer({{"content", text}, {"prompt", text}});
}

class WarmWriter final : public ReplyWriter {
 public:
  using ReplyWriter::ReplyWriter;

 private:
  void begin() override {}
  void keep_alive() override { send("", {{"status", "prefill"}}); }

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
  std::vector<Prompt> prompts = body["messages"].present() ? std::vector<Prompt>{read_openai_chat(body)}
                                : body["prompt"].present() ? std::vector<Prompt>{RawText{body["prompt"].text()}}
                                                           : service.ways_to_warm(body["text"].text());
  Query query = warming({});
  query.cache_salt = body["cache_salt"].text_or("");
  writer.relay(std::move(query), std::move(prompts));
}

Route json_route(CompletionBackend& service, std::chrono::milliseconds heartbeat, const char* path, Dialect dialect,
                 std::function<void(const Call&)> handle) {
  return {"POST", path, dialect, [=, &service, answer = std::move(handle)](Exchange& exchange) {
            try {
              const Json body = parse_body(exchange.take_body());
              answer({service, exchange, Field(body), heartbeat});
            } catch (const Refusal& refusal) {
              exchange.note(reason_for_log(refusal));
              exchange.send(status_of(refusal), "application/json", refusal_body(dialect, refusal));
            }
          }};
}

}  // namespace

std::vector<Route> protocol_routes(CompletionBackend& service, std::chrono::milliseconds heartbeat) {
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
