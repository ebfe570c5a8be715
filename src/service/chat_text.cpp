#include "service/chat_text.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/digest.h"
#include "base/error.h"
#include "base/json_members.h"
#include "base/json_parser.h"
#include "service/messages.h"
#include "text/reply/markers.h"

namespace tidepool::service {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kDeepestArguments = 32;

// A call that was cut short comes back with every later turn, so it must not be refused.
Json arguments_of(const ToolCall& call) {
  std::optional<Json> parsed =
      try_parse_json<Json>(call.arguments, {.depth = kDeepestArguments, .keys = kMostOrderedKeys});
  if (parsed && parsed->is_object()) return std::move(*parsed);
  return after_blanks(call.arguments).empty() ? Json::object() : Json{{"unparsed", call.arguments}};
}

// Templates take a call's arguments as an object.
Json for_template(const Message& message) {
  Json result = message_json(message);
  for (size_t i = 0; i < message.calls.size(); ++i)
    result["tool_calls"][i]["function"]["arguments"] = arguments_of(message.calls[i]);
  return result;
}

void add_instruction(std::string_view text, std::vector<Message>& messages) {
  if (messages.empty() || messages.front().role != Role::system) messages.insert(messages.begin(), {Role::system});
  add_paragraph(messages.front().content, text);
}

void describe_tools(const std::vector<const Tool*>& tools, std::vector<Message>& messages) {
  std::string text = "You can call these tools:\n<tools>\n";
  for (const Tool* tool : tools) text += dump(tool_json(*tool)["function"]) + "\n";
  text += "</tools>\nTo call one, write:\n<tool_call>\n{\"name\": NAME, \"arguments\": OBJECT}\n</tool_call>";
  add_instruction(text, messages);
}

// A model that is not told of the schema goes on calling tools, as the grammar allows nothing else that it would say.
// The first message is the same in every turn. A new system message would displace the template's own.
void describe_answer(std::string_view schema, std::vector<Message>& messages) {
  const std::string text = fmt::format(
      "When you need no more tools, give your final answer as JSON alone, following this schema:\n{}", schema);
  if (messages.empty() || messages.front().role != Role::user) return add_instruction(text, messages);
  add_paragraph(messages.front().content, text);
}

void spell_out_calls(CallSyntax syntax, Message& message) {
  const bool listed = syntax == CallSyntax::granite;
  std::string text;
  for (const ToolCall& call : std::exchange(message.calls, {})) {
    const std::string object = fmt::format(R"({{"name": {}, "arguments": {}}})", dump(call.name), call.arguments);
    add_paragraph(text, listed ? object : fmt::format("{}\n{}\n{}", kCallTags.open, object, kCallTags.close),
                  listed ? ", " : "\n");
  }
  add_paragraph(message.content, listed && !text.empty() ? fmt::format("{}[{}]", kGraniteCalls, text) : text, "\n");
}

// Llama 3's template refuses more than one call in a message.
std::vector<Message> with_single_calls(const std::vector<Message>& messages) {
  std::vector<Message> result;
  for (const Message& message : messages) {
    result.push_back(message);
    result.back().calls.resize(std::min<size_t>(1, message.calls.size()));
    for (size_t i = 1; i < message.calls.size(); ++i)
      result.push_back({.role = Role::assistant, .calls = {message.calls[i]}});
  }
  return result;
}

// Mistral's templates refuse any id that is not nine letters and digits.
void shorten_id(std::string& id) {
  const Digest digest = sha256({std::as_bytes(std::span(id))});
  id.clear();
  for (int i = 0; i < 9; ++i) id += static_cast<char>('a' + static_cast<uint8_t>(digest[i]) % 26);
}

void fold_system_prompt(std::vector<Message>& messages) {
  if (messages.empty() || messages.front().role != Role::system) return;
  messages.front().role = Role::user;
  if (messages.size() < 2 || messages[1].role != Role::user) return;
  add_paragraph(messages.front().content, messages[1].content);
  messages.erase(messages.begin() + 1);
}

// Those of the prompt's head. A template explains calls only if it has some.
std::vector<const Tool*> listed_tools(const Chat& chat) {
  const bool all_deferred = chat.deferred_tools.size() == chat.tools.size();
  std::vector<const Tool*> listed;
  for (const Tool& tool : chat.tools) {
    if (all_deferred || !chat.deferred_tools.contains(tool.name)) listed.push_back(&tool);
  }
  return listed;
}

std::string_view effort_for(const TemplateTraits& traits, std::optional<Effort> effort, std::optional<bool> thinking) {
  if (traits.switches_by_effort && thinking == false) return "none";
  if (traits.switches_by_effort && thinking == true) effort = effort.value_or(Effort::high);
  return effort ? traits.efforts[static_cast<size_t>(*effort)] : "";
}

// Puts into the messages' text whatever the template would leave out.
void write_in(const TemplateTraits& traits, const Chat& chat, std::vector<Message>& messages) {
  if (!chat.tools.empty()) {
    if (!traits.shows_tools) describe_tools(listed_tools(chat), messages);
    if (chat.answer_schema) describe_answer(*chat.answer_schema, messages);
    if (!traits.explains_calls && !messages.empty() && messages.front().role == Role::system)
      add_instruction(
          fmt::format(R"(To call tools, write only {}[{{"name": NAME, "arguments": OBJECT}}, ...])", kGraniteCalls),
          messages);
  }
  if (!traits.shows_system) fold_system_prompt(messages);
  for (Message& message : messages) {
    if (!traits.shows_calls) spell_out_calls(traits.syntax, message);
    if (!traits.shows_results && message.role == Role::tool) message = as_user_message(message);
  }
}

Json messages_for(CallSyntax syntax, std::vector<Message> messages) {
  if (syntax == CallSyntax::bare_json) messages = with_single_calls(messages);
  Json list = Json::array();
  for (Message& message : messages) {
    if (call_tags(syntax).open == kMistralCalls) {
      shorten_id(message.call_id);
      for (ToolCall& call : message.calls) shorten_id(call.id);
    }
    list.push_back(for_template(message));
  }
  return list;
}

}  // namespace

MarkedText chat_text(const ChatTemplate& chat_template, const TemplateTraits& traits, const Chat& chat,
                     std::vector<Message> messages, Tail tail, std::optional<bool> thinking) {
  // Without this, Qwen3.6 drops a whole tool loop's reasoning at the next user's turn, and the loop is prefilled again.
  Json variables = {{"preserve_thinking", true}};
  if (thinking) variables[traits.thinking_switch] = *thinking;
  if (const std::string_view effort = effort_for(traits, chat.thinking.effort, thinking); !effort.empty())
    variables["reasoning_effort"] = effort;
  if (!chat.template_variables.empty()) variables.update(Json::parse(chat.template_variables));
  variables["add_generation_prompt"] = tail == Tail::open_reply;
  if (traits.needs_tool_list) variables["tools"] = Json::array();
  if (traits.shows_tools) {
    for (const Tool* tool : listed_tools(chat)) list_member(variables, "tools").push_back(tool_json(*tool));
  }
  write_in(traits, chat, messages);
  const TurnRules& rules = chat.tools.empty() ? traits.turns : traits.turns_with_tools;
  variables["messages"] = messages_for(traits.syntax, with_regular_turns(std::move(messages), rules, tail));
  return chat_template.render_variables(variables, "use --raw, /v1/completions or --chat-template-file");
}

}  // namespace tidepool::service
