#include <array>
#include <utility>

#include "engine/service/random_id.h"
#include "server/protocols/reply_writer.h"

// Anthropic's /v1/messages.
namespace tidepool::server {
namespace {

using namespace service;

// Clients insist on one, and return it unread.
constexpr std::string_view kSignature = "dGlkZXBvb2w=";

Message read_assistant(const Field& content) {
  Message message{Role::assistant};
  for (const Field& block : content.items()) {
    if (block["type"] == "thinking") {
      message.reasoning += block["thinking"].text();
    } else if (block["type"] == "tool_use") {
      message.calls.push_back({block["id"].text(), block["name"].text(), block["input"].object_text().value_or("{}")});
    } else if (block["type"] != "redacted_thinking") {
      add_part(block, Attachments::replace, message.content);
    }
  }
  return message;
}

// Text after a result is a reminder from the client. As a turn of its own it would look like a new question.
void read_user(const Field& content, Attachments attachments, std::vector<Message>& messages) {
  const size_t before = messages.size();
  for (const Field& block : content.items()) {
    if (block["type"] == "tool_result") {
      const char* mark = block["is_error"].flag() == true ? "Error: " : "";
      messages.push_back({.role = Role::tool,
                          .content = mark + read_text(block["content"], Attachments::replace),
                          .call_id = block["tool_use_id"].text()});
      continue;
    }
    const bool reminder = block["text"].text_or("").starts_with("<system-reminder>");
    if (messages.size() == before || (messages.back().role == Role::tool && !reminder))
      messages.push_back({Role::user});
    add_part(block, messages.size() > before + 1 ? Attachments::replace : attachments, messages.back().content);
  }
}

Chat read_chat(const Field& body) {
  const Field choice = body["tool_choice"];
  Chat chat{.messages = {{Role::system, read_text(body["system"], Attachments::replace)}},
            .parallel_calls = choice["disable_parallel_tool_use"].flag() != true};
  const std::vector<Field> items = body["messages"].required().items(kMostMessages);
  for (const Field& item : items) {
    const Field role = item["role"].required();
    const Field content = item["content"].required();
    if (role != "user" && role != "assistant" && role != "system") role.refuse("must be user, assistant or system");
    if (role == "system" || !content.is_list()) {
      chat.messages.push_back({role == "user"     ? Role::user
                               : role == "system" ? Role::system
                                                  : Role::assistant,
                               read_text(content, Attachments::replace)});
    } else if (role == "assistant") {
      chat.messages.push_back(read_assistant(content));
    } else {
      read_user(content, &item == &items.back() ? Attachments::refuse : Attachments::replace, chat.messages);
    }
  }
  // Hosted tools have a dated type, and nobody here to run them.
  for (const Field& tool : body["tools"].items(kMostTools)) {
    if (tool["type"].text_or("custom") == "custom") chat.tools.push_back(read_tool(tool, tool["input_schema"]));
  }
  if (choice["type"] == "tool") {
    read_tool_choice(choice, choice["name"], chat);
  } else if (choice["type"] == "any" || choice["type"] == "none") {
    chat.tool_choice = choice["type"] == "any" ? ToolChoice::required : ToolChoice::none;
  } else if (choice.present() && choice["type"] != "auto") {
    choice["type"].refuse("must be auto, any, none or tool");
  }
  read_thinking(body, chat);
  // In this protocol a model thinks only when it is asked to.
  chat.thinking.enabled = chat.thinking.enabled.value_or(false);
  return chat;
}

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
    Json figures = {{"usage", usage(finished.reply.cached_tokens, finished.written_tokens)}};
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
  Json usage(int cached, int written) const {
    return {{"input_tokens", prompt_tokens_ - cached},
            {"cache_read_input_tokens", cached},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", written}};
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
  Query query = read_query(call.body, call.defaults());
  query.prompt = read_chat(call.body);
  query.stops = read_stops(call.body["stop_sequences"]);
  const Field format = call.body["output_format"] | call.body["output_config"]["format"];
  query.schema = read_format(format, format["schema"]);
  MessageWriter writer(call);
  writer.relay({std::move(query)});
}

void count_tokens(const Call& call) {
  call.answer({{"input_tokens", call.service.count_tokens(read_chat(call.body))}});
}

}  // namespace tidepool::server
