#include <array>
#include <utility>

#include "server/protocols/messages_request.h"
#include "server/protocols/reply_writer.h"
#include "service/random_id.h"

// Anthropic's /v1/messages.
namespace tidepool::server {
namespace {

using namespace service;

// Clients insist on one, and return it unread.
constexpr std::string_view kSignature = "dGlkZXBvb2w=";

const char* stop_reason(Ending ending) {
  constexpr std::array kReasons = {"end_turn", "stop_sequence", "tool_use", "max_tokens", "max_tokens"};
  return kReasons[static_cast<size_t>(ending)];
}

class MessageWriter final : public ReplyWriter {
 public:
  using ReplyWriter::ReplyWriter;

 private:
  void begin() override {
    message_ = {{"id", make_id("msg_")},    {"type", "message"},
                {"role", "assistant"},      {"model", call_.service.model_name()},
                {"content", Json::array()}, {"stop_reason", nullptr},
                {"stop_sequence", nullptr}};
  }

  void take(const Event& event) override {
    if (const auto* started = std::get_if<Started>(&event.what)) {
      message_["usage"] = usage(started->cached_tokens, 0);
      emit("message_start", {{"message", message_}});
    } else if (const auto* reasoning = std::get_if<ReasoningText>(&event.what)) {
      if (!is_open("thinking")) open({{"type", "thinking"}, {"thinking", ""}, {"signature", ""}});
      add("thinking_delta", "thinking", reasoning->text);
    } else if (const auto* answer = std::get_if<AnswerText>(&event.what)) {
      if (!is_open("text")) open({{"type", "text"}, {"text", ""}});
      add("text_delta", "text", answer->text);
    } else if (const auto* call = std::get_if<CallStarted>(&event.what)) {
      open({{"type", "tool_use"}, {"id", call->id}, {"name", call->name}, {"input", Json::object()}});
    } else if (const auto* arguments = std::get_if<CallArguments>(&event.what)) {
      add("input_json_delta", "partial_json", arguments->text);
    } else {
      finish(std::get<Finished>(event.what));
    }
  }

  void finish(const Finished& finished) {
    close();
    const Json ending = {
        {"stop_reason", stop_reason(finished.ending)},
        {"stop_sequence", finished.ending == Ending::stop_string ? Json(finished.stop_string) : Json()}};
    Json figures = {{"usage", usage(finished.reply.cached_tokens, finished.completion_tokens)}};
    figures["usage"]["output_tokens_details"] = {{"thinking_tokens", finished.reasoning_tokens}};
    add_figures(finished.reply, figures);
    message_.update(ending);
    message_.update(figures);
    figures["delta"] = ending;
    emit("message_delta", figures);
  }

  void keep_alive() override { emit("ping", Json::object()); }

  Json end() override {
    emit("message_stop", Json::object());
    return message_;
  }

  void fail_stream(const Refusal& refusal) override {
    call_.exchange.send_event("error", refusal_body(Dialect::anthropic, refusal));
  }

  // The three kinds of input add up to the prompt.
  Json usage(int cached, int generated) const {
    return {{"input_tokens", prompt_tokens_ - cached},
            {"cache_read_input_tokens", cached},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", generated}};
  }

  void emit(const char* type, const Json& fields) const {
    Json event = {{"type", type}};
    event.update(fields);
    send(type, event);
  }

  bool is_open(const char* type) const { return !block_.is_null() && block_["type"] == type; }
  size_t index() const { return message_["content"].size(); }

  void open(Json block) {
    close();
    block_ = std::move(block);
    emit("content_block_start", {{"index", index()}, {"content_block", block_}});
  }

  void add(const char* type, const char* key, std::string_view text) {
    text_ += text;
    emit("content_block_delta", {{"index", index()}, {"delta", {{"type", type}, {key, text}}}});
  }

  void close() {
    if (block_.is_null()) return;
    if (is_open("tool_use")) {
      block_["input"] = parse_arguments(text_);
    } else {
      block_[block_["type"].get<std::string>()] = text_;
    }
    if (is_open("thinking")) {
      block_["signature"] = kSignature;
      add("signature_delta", "signature", kSignature);
    }
    emit("content_block_stop", {{"index", index()}});
    message_["content"].push_back(std::exchange(block_, {}));
    text_.clear();
  }

  Json message_;
  Json block_;        // the open one, or null
  std::string text_;  // what it has been given
};

}  // namespace

void messages(const Call& call) {
  Query query = read_query(call.body);
  query.prompt = read_anthropic_chat(call.body);
  query.stops = read_stops(call.body["stop_sequences"]);
  query.schema = std::get<Chat>(query.prompt).answer_schema;
  MessageWriter writer(call);
  writer.relay(std::move(query));
}

void count_tokens(const Call& call) {
  call.answer({{"input_tokens", call.service.count_tokens(read_anthropic_chat(call.body))}});
}

}  // namespace tidepool::server
