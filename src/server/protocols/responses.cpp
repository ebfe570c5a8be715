#include <utility>

#include "server/protocols/reply_writer.h"
#include "server/protocols/responses_request.h"
#include "service/random_id.h"

// OpenAI's /v1/responses, without stored state.
namespace tidepool::server {
namespace {

using namespace service;

class ResponseWriter final : public ReplyWriter {
 public:
  ResponseWriter(const Call& call, ToolOrigins origins) : ReplyWriter(call), origins_(std::move(origins)) {
    response_ = {{"id", make_id("resp_")},
                 {"object", "response"},
                 {"created_at", unix_time()},
                 {"status", "in_progress"},
                 {"model", call.service.model_name()},
                 {"output", Json::array()},
                 {"error", nullptr},
                 {"incomplete_details", nullptr},
                 {"parallel_tool_calls", call.body["parallel_tool_calls"].flag().value_or(true)},
                 {"tool_choice", call.body["tool_choice"].is_text() ? call.body["tool_choice"].text() : "auto"},
                 {"tools", Json::array()},
                 {"usage", nullptr}};
  }

 private:
  void begin() override {
    emit("created", {{"response", response_}});
    keep_alive();
  }

  void take(const Event& event) override {
    if (const auto* reasoning = std::get_if<ReasoningText>(&event.what)) {
      if (!is_open("reasoning"))
        open({{"type", "reasoning"}, {"id", make_id("rs_")}, {"summary", Json::array()}, {"content", Json::array()}});
      add(reasoning->text);
    } else if (const auto* answer = std::get_if<AnswerText>(&event.what)) {
      if (!is_open("message"))
        open({{"type", "message"}, {"id", make_id("msg_")}, {"role", "assistant"}, {"content", Json::array()}});
      add(answer->text);
    } else if (const auto* call = std::get_if<CallStarted>(&event.what)) {
      open(call_item(*call));
    } else if (const auto* arguments = std::get_if<CallArguments>(&event.what)) {
      add(arguments->text);
    } else if (const auto* finished = std::get_if<Finished>(&event.what)) {
      finish(*finished);
    }
  }

  void finish(const Finished& finished) {
    const bool cut = finished.ending == Ending::length || finished.ending == Ending::cancelled;
    response_["status"] = cut ? "incomplete" : "completed";
    close(cut ? "incomplete" : "completed");
    if (cut) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    const int generated = finished.completion_tokens;
    response_["usage"] = {
        {"input_tokens", prompt_tokens_},
        {"input_tokens_details", {{"cached_tokens", finished.reply.cached_tokens}, {"cache_write_tokens", 0}}},
        {"output_tokens", generated},
        {"output_tokens_details", {{"reasoning_tokens", finished.reasoning_tokens}}},
        {"total_tokens", prompt_tokens_ + generated}};
    add_figures(finished.reply, response_);
  }

  // Codex counts only events that it can parse.
  void keep_alive() override { emit("in_progress", {{"response", response_}}); }

  Json end() override {
    emit(response_["status"].get<std::string>(), {{"response", response_}});
    return response_;
  }

  // Codex compacts its history only if it hears of the overflow inside a stream.
  bool belongs_in_stream(const Refusal& refusal) const override {
    return refusal.kind == Refusal::Kind::prompt_too_long;
  }

  void fail_stream(const Refusal& refusal) override {
    response_["status"] = "failed";
    response_["error"] = {{"code", belongs_in_stream(refusal) ? "context_length_exceeded" : "server_error"},
                          {"message", refusal.what()}};
    end();
  }

  Json call_item(const CallStarted& call) const {
    const ToolOrigin origin = origins_.contains(call.name) ? origins_.at(call.name) : ToolOrigin{.name = call.name};
    if (origin.kind == ToolOrigin::Kind::search) {
      return {{"type", "tool_search_call"},
              {"id", make_id("tsc_")},
              {"call_id", call.id},
              {"execution", "client"},
              {"arguments", Json::object()}};
    }
    const bool custom = origin.kind == ToolOrigin::Kind::custom;
    Json item = {{"type", custom ? "custom_tool_call" : "function_call"},
                 {"id", make_id(custom ? "ctc_" : "fc_")},
                 {"call_id", call.id},
                 {"name", origin.name},
                 {custom ? "input" : "arguments", ""}};
    if (!origin.space.empty()) item["namespace"] = origin.space;
    return item;
  }

  void emit(const std::string& name, const Json& fields) {
    Json event = {{"type", "response." + name}, {"sequence_number", sequence_number_++}};
    event.update(fields);
    send("response." + name, event);
  }

  void emit_for_item(const std::string& name, Json fields) {
    fields["item_id"] = item_["id"];
    fields["output_index"] = response_["output"].size();
    if (has_parts()) fields["content_index"] = 0;
    if (name.starts_with("output_text")) fields["logprobs"] = Json::array();
    emit(name, fields);
  }

  bool is_open(const char* type) const { return !item_.is_null() && item_["type"] == type; }
  bool has_parts() const { return item_.contains("content"); }
  std::string stream_name() const {
    return is_open("message") ? "output_text" : is_open("reasoning") ? "reasoning_text" : "function_call_arguments";
  }

  Json part() const {
    Json result = {{"type", stream_name()}, {"text", text_}};
    if (is_open("message")) result["annotations"] = Json::array();
    return result;
  }

  void open(Json item) {
    close("completed");
    item_ = std::move(item);
    item_["status"] = "in_progress";
    emit("output_item.added", {{"output_index", response_["output"].size()}, {"item", item_}});
    if (has_parts()) emit_for_item("content_part.added", {{"part", part()}});
  }

  // Free text is known only once the object around it is whole.
  void add(const std::string& text) {
    text_ += text;
    if (streams_ && (has_parts() || is_open("function_call")))
      emit_for_item(stream_name() + ".delta", {{"delta", text}});
  }

  void close(const char* status) {
    if (item_.is_null()) return;
    if (has_parts()) {
      emit_for_item(stream_name() + ".done", {{"text", text_}});
      emit_for_item("content_part.done", {{"part", part()}});
      item_["content"].push_back(part());
    } else if (is_open("function_call")) {
      item_["arguments"] = text_;
      emit_for_item(stream_name() + ".done", {{"name", item_["name"]}, {"arguments", text_}});
    } else if (is_open("tool_search_call")) {
      item_["arguments"] = parse_arguments(text_);
    } else {
      const Json input = parse_arguments(text_)["input"];
      item_["input"] = input.is_string() ? input : Json(text_);
      emit_for_item("custom_tool_call_input.delta", {{"delta", item_["input"]}});
      emit_for_item("custom_tool_call_input.done", {{"input", item_["input"]}});
    }
    item_["status"] = status;
    // Codex runs whatever call it is told is done, so one that was cut appears only in the last event.
    if (has_parts() || item_["status"] == "completed")
      emit("output_item.done", {{"output_index", response_["output"].size()}, {"item", item_}});
    response_["output"].push_back(std::exchange(item_, {}));
    text_.clear();
  }

  ToolOrigins origins_;
  Json response_;
  Json item_;         // the open one, or null
  std::string text_;  // what it has been given
  int sequence_number_ = 0;
};

}  // namespace

void responses(const Call& call) {
  ToolOrigins origins;
  Query query = read_query(call.body);
  query.prompt = read_responses_chat(call.body, origins);
  query.schema = std::get<Chat>(query.prompt).answer_schema;
  if (call.body["top_logprobs"].integer(0, INT32_MAX) > 0)
    call.body["top_logprobs"].refuse("is served only by /v1/chat/completions");
  if (call.body["background"].flag() == true)
    call.body["background"].refuse("needs stored replies, and this server keeps none");
  ResponseWriter writer(call, std::move(origins));
  writer.relay(std::move(query));
}

}  // namespace tidepool::server
