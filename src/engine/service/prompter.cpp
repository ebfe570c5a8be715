#include "engine/service/prompter.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/digest.h"
#include "base/json.h"
#include "engine/service/messages.h"
#include "engine/service/refusal.h"
#include "text/reply/markers.h"
#include "text/text_file.h"

namespace tidepool::service {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kDeepestArguments = 32;
constexpr std::string_view kLagunaEnd = "</assistant>";

// What a template writes for a call to probe_call. The first that it shows decides.
struct SyntaxSign {
  std::string_view text;
  CallSyntax syntax;
};

constexpr std::array kSyntaxSigns = {
    SyntaxSign{"<function=probe_call>", CallSyntax::xml},
    SyntaxSign{"<tool_call>probe_call", CallSyntax::arg_tags},
    SyntaxSign{"call:probe_call{", CallSyntax::gemma},
    SyntaxSign{"[TOOL_CALLS]probe_call", CallSyntax::named_json},
    SyntaxSign{kMistralCalls, CallSyntax::json_list},
    SyntaxSign{kCallTags.open, CallSyntax::tagged_json},
    SyntaxSign{R"("probe_call", "parameters")", CallSyntax::bare_json},
};

// A call that was cut short comes back with every later turn, so it must not be refused.
Json arguments_of(const ToolCall& call) {
  if (const JsonExtent extent = measure_json(call.arguments);
      extent.depth <= kDeepestArguments && extent.most_keys <= kMostOrderedKeys) {
    if (Json parsed = Json::parse(call.arguments, nullptr, false); parsed.is_object()) return parsed;
  }
  return after_blanks(call.arguments).empty() ? Json::object() : Json{{"unparsed", call.arguments}};
}

// Templates take a call's arguments as an object.
Json for_template(const Message& message) {
  Json result = message_json(message);
  for (size_t i = 0; i < message.calls.size(); ++i)
    result["tool_calls"][i]["function"]["arguments"] = arguments_of(message.calls[i]);
  return result;
}

void describe_tools(const std::vector<Tool>& tools, std::vector<Message>& messages) {
  std::string text = "You can call these tools:\n<tools>\n";
  for (const Tool& tool : tools) text += dump(tool_json(tool)["function"]) + "\n";
  text += "</tools>\nTo call one, write:\n<tool_call>\n{\"name\": NAME, \"arguments\": OBJECT}\n</tool_call>";
  if (messages.empty() || messages.front().role != Role::system) messages.insert(messages.begin(), {Role::system});
  add_paragraph(messages.front().content, text);
}

void spell_out_calls(Message& message) {
  for (const ToolCall& call : std::exchange(message.calls, {})) {
    add_paragraph(message.content,
                  fmt::format("{}\n{{\"name\": {}, \"arguments\": {}}}\n{}", kCallTags.open, dump(call.name),
                              call.arguments, kCallTags.close),
                  "\n");
  }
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

}  // namespace

Prompter::Prompter(const Checkpoint& checkpoint, Tokenizer tokenizer,
                   const std::optional<std::filesystem::path>& template_file, std::optional<bool> thinking)
    : tokenizer_(std::move(tokenizer)),
      template_(checkpoint, template_file ? std::optional(read_text_file(*template_file)) : std::nullopt),
      thinking_(thinking) {
  if (template_file) template_.render(std::array{ChatMessage{"user", "Hello"}});  // throws if it cannot be used
  abilities_ = probe();
}

Prompter::Abilities Prompter::probe() {
  abilities_ = {.shows_system = true, .shows_tools = true, .shows_calls = true, .shows_results = true};
  const auto shows = [&](const Chat& chat, std::string_view text, std::optional<bool> thinking = {}) {
    try {
      return render_messages(chat, chat.messages, true, thinking).text().find(text) != std::string::npos;
    } catch (const Refusal&) {
      return false;
    }
  };
  const Chat plain{{{Role::system, "Be brief."}, {Role::user, "probe_question"}}};
  const Chat unguided{{plain.messages.back()}};
  abilities_.shows_system = shows(plain, "probe_question");
  Chat tools = plain;
  tools.tools = {{"probe_tool", "", R"({"type": "object", "properties": {}})"}};
  Chat called = tools;
  called.messages.push_back({.role = Role::assistant, .calls = {{"call00001", "probe_call", R"({"a": 1})"}}});
  called.messages.push_back({.role = Role::tool, .content = "probe_result", .call_id = "call00001"});
  Chat reasoned = called;
  reasoned.messages[2].reasoning = "Hm.";

  Abilities found{.chats = shows(plain, "probe_question"),
                  .shows_system = abilities_.shows_system,
                  .shows_tools = shows(tools, "probe_tool"),
                  .shows_calls = shows(called, "probe_call"),
                  .shows_results = shows(called, "probe_result"),
                  .spelled_end = shows(called, kLagunaEnd) ? kLagunaEnd : ""};
  const auto* think = std::ranges::find_if(kThinkTags, [&](const Tags& tags) {
    return shows(unguided, tags.open, false) || shows(unguided, tags.open, true) || shows(reasoned, tags.open, true);
  });
  found.thinks = think != kThinkTags.end();
  if (found.thinks) found.think = *think;
  const auto* sign =
      std::ranges::find_if(kSyntaxSigns, [&](const SyntaxSign& each) { return shows(called, each.text); });
  if (found.shows_calls && sign != kSyntaxSigns.end()) found.syntax = sign->syntax;
  return found;
}

Prompter::Rendered Prompter::render(const Prompt& prompt) const {
  if (const auto* chat = std::get_if<Chat>(&prompt)) return render_chat(*chat);
  const auto* raw = std::get_if<RawText>(&prompt);
  if (raw == nullptr) return {{std::get<std::vector<Token>>(prompt)}};
  return {{tokenizer_.with_bos(tokenizer_.encode(raw->text, raw->plain ? Specials::as_text : Specials::parse))}};
}

std::optional<bool> Prompter::thinking_for(const Chat& chat) const {
  const Thinking& asked = chat.thinking;
  return asked.enabled ? asked.enabled : asked.effort || asked.budget_tokens ? true : thinking_;
}

Prompter::Rendered Prompter::render_chat(const Chat& chat) const {
  std::vector<Message> messages = tidy(chat.messages);
  std::string begun;
  if (!messages.empty() && messages.back().role == Role::assistant && messages.back().calls.empty()) {
    begun = std::move(messages.back().content);
    messages.pop_back();
  }
  if (messages.empty()) throw Refusal(Refusal::Kind::invalid, "there is no message to answer", "messages");

  const std::optional<bool> thinking = begun.empty() ? thinking_for(chat) : false;
  MarkedText text = render_messages(chat, messages, true, thinking);
  const std::string_view end = std::string_view(text.text()).substr(0, text.text().find_last_not_of(kBlanks) + 1);
  const Tags think = abilities_.think;
  const bool opened = end.ends_with(think.open) && !text.any_marked(end.size() - think.open.size(), end.size());
  const bool closed = end.ends_with(think.close) || !begun.empty();
  if (opened && thinking == false) text.append(fmt::format("\n{}\n\n", think.close));  // the template has no switch
  text.append(begun, true);
  using enum ReplyParser::Start;
  Rendered rendered{tokenize(text), closed || (opened && thinking == false) ? answer : opened ? reasoning : either};

  // Templates may add a system prompt of their own, so it is found as whatever precedes the first user's words.
  messages.resize(messages.front().role == Role::system ? 1 : 0);
  messages.push_back({Role::user});
  Request& request = rendered.request;
  request.system_tokens =
      shared_prefix(request.prompt, tokenize(render_messages(chat, messages, true, thinking)).prompt);
  return rendered;
}

MarkedText Prompter::render_messages(const Chat& chat, std::vector<Message> messages, bool open_reply,
                                     std::optional<bool> thinking) const {
  // Without this, Qwen3.6 drops a whole tool loop's reasoning at the next user's turn, and the loop is read again.
  Json variables = {{"preserve_thinking", true}};
  if (thinking) variables["enable_thinking"] = *thinking;
  if (!chat.template_variables.empty()) variables.update(Json::parse(chat.template_variables));
  variables["add_generation_prompt"] = open_reply;
  if (!abilities_.shows_tools && !chat.tools.empty()) describe_tools(chat.tools, messages);
  for (size_t i = 0; abilities_.shows_tools && i < chat.tools.size(); ++i)
    variables["tools"][i] = tool_json(chat.tools[i]);
  if (abilities_.syntax == CallSyntax::bare_json) messages = with_single_calls(messages);
  if (!abilities_.shows_system) fold_system_prompt(messages);
  Json list = Json::array();
  for (Message& message : messages) {
    if (call_tags(abilities_.syntax).open == kMistralCalls) {
      shorten_id(message.call_id);
      for (ToolCall& call : message.calls) shorten_id(call.id);
    }
    if (!abilities_.shows_calls) spell_out_calls(message);
    if (!abilities_.shows_results && message.role == Role::tool)
      message = {Role::user, fmt::format("<tool_response>\n{}\n</tool_response>", message.content)};
    list.push_back(for_template(message));
  }
  variables["messages"] = std::move(list);
  try {
    return template_.render_variables(variables, "use /v1/completions or --chat-template-file");
  } catch (const Error& error) {
    throw Refusal(Refusal::Kind::invalid, error.what(), "messages");
  }
}

// A message ends with a token that would end a reply, and no text around such a token changes how it is cut.
Request Prompter::tokenize(const MarkedText& text) const {
  Request request{tokenizer_.with_bos(tokenizer_.encode(text))};
  for (size_t i = 0; i < request.prompt.size(); ++i) {
    if (tokenizer_.ends_generation(request.prompt[i])) request.borders.push_back(static_cast<int>(i) + 1);
  }
  request.stable_tokens = request.borders.empty() ? 0 : request.borders.back();
  return request;
}

std::optional<Request> Prompter::read_ahead(const Chat& chat, Message reply) const {
  std::vector<Message> messages = tidy(chat.messages);
  if (messages.back().role == Role::assistant) return {};
  const auto from_model = [](const Message& message) { return message.role == Role::assistant; };
  const bool drops_reasoning =
      std::ranges::any_of(messages, from_model) &&
      std::ranges::all_of(messages, [](const Message& each) { return each.reasoning.empty(); });
  if (drops_reasoning) reply.reasoning.clear();
  const Message next = reply.calls.empty()
                           ? Message{Role::user, "."}
                           : Message{.role = Role::tool, .content = ".", .call_id = reply.calls.front().id};
  messages.insert(messages.end(), {std::move(reply), next});

  Request request = tokenize(render_messages(chat, std::move(messages), false, thinking_for(chat)));
  if (request.borders.size() < 2) return {};
  request.borders.pop_back();
  request.stable_tokens = request.borders.back();
  request.prompt.resize(request.stable_tokens);
  request.max_tokens = 0;
  request.background = true;
  return request;
}

}  // namespace tidepool::service
