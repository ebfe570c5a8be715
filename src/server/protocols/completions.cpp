#include <algorithm>
#include <utility>

#include "base/json_members.h"
#include "server/protocols/content.h"
#include "server/protocols/reply_writer.h"
#include "server/protocols/tool_set.h"
#include "service/random_id.h"
#include "service/spellings.h"

// OpenAI's /v1/chat/completions and /v1/completions, which differ only in their prompts and choices.
namespace tidepool::server {
namespace {

using namespace service;

constexpr size_t kMostPrompts = 64;
constexpr float kLeastLogprob = -9999;

ToolCall read_function_call(std::string id, const Field& function) {
  if (function["input"].is_text())
    return {std::move(id), function["name"].text(), dump({{"input", function["input"].text()}})};
  const Field arguments = function["arguments"];
  return {std::move(id), function["name"].text(),
          arguments.is_object() ? *arguments.object_text() : arguments.text_or("")};
}

std::optional<std::string> read_response_format(const Field& body) {
  const Field format = body["response_format"];
  return read_schema(body, format, format["schema"] | format["json_schema"]["schema"]);
}

Message read_message(const Field& item, Attachments attachments) {
  const Field name = item["role"].required();
  const std::optional<Role> role = name.is_text() ? role_named(name.text()) : std::nullopt;
  if (!role) name.refuse(fmt::format("must be {}", kRoleNames));
  if (role == Role::user) return {.role = Role::user, .content = read_text(item["content"].required(), attachments)};
  Message message{.role = *role, .content = read_text(item["content"], Attachments::replace)};
  if (role == Role::tool) message.call_id = item["tool_call_id"].text_or("");
  if (role != Role::assistant) return message;
  message.reasoning = (item["reasoning_content"] | item["reasoning"]).text_or("");
  if (message.content.empty()) message.content = item["refusal"].text_or("");
  for (const Field& call : item["tool_calls"].items())
    message.calls.push_back(read_function_call(call["id"].text_or(""), call["function"] | call["custom"]));
  if (message.calls.empty() && item["function_call"].present())
    message.calls.push_back(read_function_call("", item["function_call"]));
  return message;
}

std::vector<Prompt> read_prompts(const Field& prompt) {
  const auto one = [](const Field& field) -> Prompt {
    if (!field.is_list()) return RawText{field.text()};
    return field.integers(0, INT32_MAX);
  };
  const auto is_prompt = [](const Json& item) { return item.is_string() || item.is_array(); };
  if (!prompt.is_list() || prompt.json().empty() || !is_prompt(prompt.json().front())) return {one(prompt)};
  if (prompt.json().size() > kMostPrompts) prompt.refuse(fmt::format("may list at most {} prompts", kMostPrompts));
  std::vector<Prompt> prompts;
  std::ranges::transform(prompt.items(), std::back_inserter(prompts), one);
  return prompts;
}

const char* finish_reason(Ending ending) {
  return ending == Ending::tool_calls                              ? "tool_calls"
         : ending == Ending::length || ending == Ending::cancelled ? "length"
                                                                   : "stop";
}

Json logprob_json(const PieceLogprob& piece) {
  return {{"token", piece.bytes},
          {"logprob", std::max(piece.value, kLeastLogprob)},
          {"bytes", std::vector<uint8_t>(piece.bytes.begin(), piece.bytes.end())}};
}

// Strings and lists are appended, objects are merged, and anything else is replaced.
void add_delta(Json& whole, const Json& delta) {
  if (whole.is_string() && delta.is_string()) {
    whole.get_ref<std::string&>() += delta.get_ref<const std::string&>();
  } else if (whole.is_array() && delta.is_array()) {
    whole.insert(whole.end(), delta.begin(), delta.end());
  } else if (whole.is_object() && delta.is_object()) {
    for (const auto& [key, value] : delta.items()) add_delta(whole[key], value);
  } else if (!delta.is_null()) {
    whole = delta;
  }
}

class CompletionWriter final : public ReplyWriter {
 public:
  struct Shape {
    bool chat;
    int prompts = 1;
    int choices_each;
  };

  CompletionWriter(const Call& call, Shape shape)
      : ReplyWriter(call),
        chat_(shape.chat),
        prompts_(shape.prompts),
        choices_each_(shape.choices_each),
        wants_usage_(call.body["stream_options"]["include_usage"].flag().value_or(false)),
        id_(make_id(chat_ ? "chatcmpl-" : "cmpl-")) {}

 private:
  void begin() override {
    choices_.resize(static_cast<size_t>(prompts_) *
                    choices_each_);  // only now, as the service has accepted their number
    for (int index = 0; index < std::ssize(choices_); ++index) {
      choices_[index] = {{"index", index}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
      choices_[index][chat_ ? "message" : "text"] = chat_ ? Json{{"role", "assistant"}, {"content", ""}} : Json("");
      if (chat_) send_delta(index, {{"role", "assistant"}, {"content", ""}});
    }
  }

  void take(const Event& event) override {
    const int index = event.choice;
    Json& choice = choices_[index];
    if (const auto* reasoning = std::get_if<ReasoningText>(&event.what)) {
      add_delta(choice["message"]["reasoning_content"], reasoning->text);
      send_delta(index, {{"reasoning_content", reasoning->text}});
    } else if (const auto* answer = std::get_if<AnswerText>(&event.what)) {
      Json& text = chat_ ? choice["message"]["content"] : choice["text"];
      const Json logprobs = logprobs_json(answer->logprobs, text.get_ref<const std::string&>().size());
      add_delta(text, answer->text);
      add_delta(choice["logprobs"], logprobs);
      send_delta(index, chat_ ? Json{{"content", answer->text}} : Json(answer->text), logprobs);
    } else if (const auto* started = std::get_if<CallStarted>(&event.what)) {
      Json& calls = list_member(choice["message"], "tool_calls");
      calls.push_back(
          {{"id", started->id}, {"type", "function"}, {"function", {{"name", started->name}, {"arguments", ""}}}});
      send_call(index, calls.back());
    } else if (const auto* arguments = std::get_if<CallArguments>(&event.what)) {
      add_delta(choice["message"]["tool_calls"].back()["function"]["arguments"], arguments->text);
      send_call(index, {{"function", {{"arguments", arguments->text}}}});
    } else if (const auto* finished = std::get_if<Finished>(&event.what)) {
      finish(index, *finished);
    }
  }

  void finish(int index, const Finished& finished) {
    Json& choice = choices_[index];
    choice["finish_reason"] = finish_reason(finished.ending);
    if (chat_ && choice["message"].contains("tool_calls") && choice["message"]["content"] == "")
      choice["message"]["content"] = nullptr;
    if (finished.thinking_cut) choice["finish_details"] = {{"close_kind", "hard"}};
    completion_tokens_ += finished.completion_tokens;
    reasoning_tokens_ += finished.reasoning_tokens;
    if (index % choices_each_ == 0) cached_tokens_ += finished.reply.cached_tokens;
    if (figures_.empty() || !finished.reply.exact()) add_figures(finished.reply, figures_);

    Json last = chunk(index, nothing());
    last["choices"][0]["finish_reason"] = choice["finish_reason"];
    if (finished.thinking_cut) last["choices"][0]["finish_details"] = choice["finish_details"];
    add_figures(finished.reply, last);
    send("", last);
  }

  // An empty delta, since some clients count only real chunks.
  void keep_alive() override {
    const auto open =
        std::ranges::find_if(choices_, [](const Json& choice) { return choice["finish_reason"].is_null(); });
    if (open != choices_.end()) send_delta(static_cast<int>(open - choices_.begin()), nothing());
  }

  Json end() override {
    Json whole = envelope();
    whole["usage"] = {{"prompt_tokens", prompt_tokens_},
                      {"completion_tokens", completion_tokens_},
                      {"total_tokens", prompt_tokens_ + completion_tokens_},
                      {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}},
                      {"completion_tokens_details", {{"reasoning_tokens", reasoning_tokens_}}}};
    if (wants_usage_) send("", whole);
    if (streams_) call_.exchange.send_event("", "[DONE]");
    whole["choices"] = choices_;
    whole.update(figures_);
    return whole;
  }

  Json nothing() const { return chat_ ? Json::object() : Json(""); }

  Json envelope() const {
    return {{"id", id_},
            {"object", !chat_     ? "text_completion"
                       : streams_ ? "chat.completion.chunk"
                                  : "chat.completion"},
            {"created", created_},
            {"model", call_.service.model_name()},
            {"choices", Json::array()}};
  }

  Json chunk(int index, const Json& delta, const Json& logprobs = {}) const {
    Json result = envelope();
    result["choices"].push_back(
        {{"index", index}, {chat_ ? "delta" : "text", delta}, {"logprobs", logprobs}, {"finish_reason", nullptr}});
    return result;
  }

  void send_delta(int index, const Json& delta, const Json& logprobs = {}) const {
    if (streams_) send("", chunk(index, delta, logprobs));
  }

  void send_call(int index, Json delta) const {
    delta["index"] = choices_[index]["message"]["tool_calls"].size() - 1;
    send_delta(index, {{"tool_calls", Json::array({delta})}});
  }

  Json logprobs_json(const std::vector<TokenLogprobs>& tokens, size_t offset) const {
    Json all = tokens.empty() ? Json() : Json::object();
    for (const auto& [chosen, top] : tokens) {
      Json others = chat_ ? Json::array() : Json::object();
      for (const PieceLogprob& other : top) {
        if (chat_) {
          others.push_back(logprob_json(other));
        } else {
          others.emplace(other.bytes, std::max(other.value, kLeastLogprob));
        }
      }
      if (chat_) {
        list_member(all, "content").push_back(logprob_json(chosen));
        all["content"].back()["top_logprobs"] = others;
        continue;
      }
      list_member(all, "tokens").push_back(chosen.bytes);
      list_member(all, "token_logprobs").push_back(std::max(chosen.value, kLeastLogprob));
      list_member(all, "top_logprobs").push_back(others);
      list_member(all, "text_offset").push_back(offset);
      offset += chosen.bytes.size();
    }
    return all;
  }

  bool chat_;
  int prompts_;
  int choices_each_;
  bool wants_usage_;
  std::string id_;
  int64_t created_ = unix_time();
  std::vector<Json> choices_;
  Json figures_ = Json::object();
  int completion_tokens_ = 0;
  int reasoning_tokens_ = 0;
  int cached_tokens_ = 0;
};

// All but the prompt.
Query read_openai_options(const Field& body) {
  Query query = read_query(body);
  query.stops = read_stops(body["stop"]);
  query.choices = read_integer(body["n"]).value_or(1);
  query.schema = read_response_format(body);
  return query;
}

}  // namespace

Chat read_openai_chat(const Field& body) {
  Chat chat{.answer_schema = read_response_format(body),
            .parallel_calls = body["parallel_tool_calls"].flag().value_or(true)};
  const std::vector<Field> items = body["messages"].required().items(kMostMessages);
  for (const Field& item : items)
    chat.messages.push_back(read_message(item, &item == &items.back() ? Attachments::refuse : Attachments::replace));
  if (body["functions"].present()) body["functions"].refuse("is not supported; send tools");
  for (const Field& tool : body["tools"].items(kMostTools)) {
    if (tool["type"] == "custom") tool.refuse("is a custom tool, which only /v1/responses serves; make it a function");
    if (tool["type"].text_or("function") == "function")
      chat.tools.push_back(read_tool(tool["function"].required(), tool["function"]["parameters"]));
  }
  read_tool_choice(body["tool_choice"], chat);
  read_thinking(body, chat);
  return chat;
}

void chat_completions(const Call& call) {
  Query query = read_openai_options(call.body);
  query.prompt = read_openai_chat(call.body);
  if (call.body["logprobs"].flag() == true) query.top_logprobs = read_integer(call.body["top_logprobs"]).value_or(0);
  CompletionWriter writer(call, {.chat = true, .choices_each = query.choices});
  writer.relay(std::move(query));
}

void completions(const Call& call) {
  const Field& body = call.body;
  Query query = read_openai_options(call.body);
  query.top_logprobs = read_integer(body["logprobs"]);
  if (body["echo"].flag() == true) body["echo"].refuse("is not supported");
  if (!body["suffix"].text_or("").empty())
    body["suffix"].refuse("is not supported; spell out the model's own markers in the prompt");
  if (body["best_of"].integer(1, INT32_MAX) > query.choices) body["best_of"].refuse("is not supported beyond n");
  std::vector<Prompt> prompts = read_prompts(body["prompt"]);
  CompletionWriter writer(call,
                          {.chat = false, .prompts = static_cast<int>(prompts.size()), .choices_each = query.choices});
  writer.relay(std::move(query), std::move(prompts));
}

}  // namespace tidepool::server
