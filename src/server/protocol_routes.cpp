#include "server/protocols/reply_writer.h"
#include "server/routes.h"

namespace tidepool::server {
namespace {

using namespace service;

void tokenize(const Service& service, const Call& call) {
  const Field& body = call.body;
  const Specials specials = body["parse_special"].flag() == true ? Specials::parse : Specials::as_text;
  const std::vector<Token> tokens =
      body["messages"].present() ? service.prompt_tokens(read_openai_chat(body))
                                 : service.tokenizer().encode((body["prompt"] | body["content"]).text(), specials);
  call.answer({{"tokens", tokens}, {"count", tokens.size()}, {"max_model_len", service.context_length()}});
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
  const std::vector<Prompt> prompts = body["messages"].present() ? std::vector<Prompt>{read_openai_chat(body)}
                                      : body["prompt"].present() ? std::vector<Prompt>{RawText{body["prompt"].text()}}
                                                                 : service.ways_to_warm(body["text"].text());
  std::vector<Query> queries;
  for (const Prompt& prompt : prompts)
    queries.emplace_back(warming(prompt)).cache_salt = body["cache_salt"].text_or("");
  writer.relay(std::move(queries));
}

Route json_route(CompletionBackend& service, std::chrono::milliseconds heartbeat, const char* path, Dialect dialect,
                 std::function<void(const Call&)> handle) {
  return {"POST", path, dialect, [=, &service, answer = std::move(handle)](Exchange& exchange) {
            try {
              const Json body = parse_body(exchange.body());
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
