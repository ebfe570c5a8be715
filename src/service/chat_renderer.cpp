#include "service/chat_renderer.h"

#include <algorithm>
#include <utility>

#include "service/messages.h"
#include "service/refusal.h"
#include "service/template_probe.h"
#include "text/reply/markers.h"
#include "text/text_file.h"

namespace tidepool::service {

ChatRenderer::ChatRenderer(const Checkpoint& checkpoint, Tokenizer tokenizer,
                           const std::optional<std::filesystem::path>& template_file, std::optional<bool> thinking)
    : tokenizer_(std::move(tokenizer)),
      template_(checkpoint, template_file ? std::optional(read_text_file(*template_file)) : std::nullopt),
      thinking_(thinking),
      traits_(probe_template(template_)) {
  if (template_file && !traits_.chats) template_.render(std::array{ChatMessage{"user", "Hello"}});  // throws why
}

ChatRenderer::Rendered ChatRenderer::render(const Prompt& prompt) const {
  if (const auto* chat = std::get_if<Chat>(&prompt)) return render_chat(*chat);
  const auto* raw = std::get_if<RawText>(&prompt);
  if (raw == nullptr) return {{std::get<std::vector<Token>>(prompt)}};
  return {{tokenizer_.with_bos(tokenizer_.encode(raw->text, raw->plain ? Specials::as_text : Specials::parse))}};
}

void ChatRenderer::mark_files(Prompt prompt, std::span<const size_t> file_ends, Request& request) const {
  constexpr size_t kMostMarkedFiles = 32;  // each costs a pass of the tokenizer
  constexpr int kUnsettledTokens = 2;      // what follows a file may change how its last characters are cut
  auto* chat = std::get_if<Chat>(&prompt);
  std::string& text = chat != nullptr ? chat->messages.back().content : std::get<RawText>(prompt).text;
  const std::string whole = text;
  for (const size_t end : file_ends.last(std::min(file_ends.size(), kMostMarkedFiles))) {
    text = whole.substr(0, end);
    request.stable_tokens =
        std::max(0, shared_prefix(request.prompt, render(prompt).request.prompt) - kUnsettledTokens);
    request.borders.push_back(request.stable_tokens);
  }
  std::ranges::sort(request.borders);
}

std::optional<bool> ChatRenderer::thinking_for(const Chat& chat) const {
  const Thinking& asked = chat.thinking;
  return asked.enabled ? asked.enabled : asked.effort || asked.budget_tokens ? true : thinking_;
}

ChatRenderer::Rendered ChatRenderer::render_chat(const Chat& chat) const {
  std::vector<Message> messages = tidy(chat.messages);
  if (messages.empty()) throw Refusal::because("there is no message to answer", "messages");
  // The reply has begun with the last message, and with those before it if the template takes them only as one.
  std::string begun;
  while (!messages.empty() && is_plain_reply(messages.back())) {
    add_paragraph(messages.back().content, begun);
    begun = std::move(messages.back().content);
    messages.pop_back();
    if (traits_.turns.allows(Irregularity::repeated_assistant)) break;
  }

  const std::optional<bool> thinking = begun.empty() ? thinking_for(chat) : false;
  MarkedText text = render_messages(chat, messages, Tail::open_reply, thinking);
  const std::string_view end = std::string_view(text.text()).substr(0, text.text().find_last_not_of(kBlanks) + 1);
  const Tags think = traits_.think;
  const bool opened = end.ends_with(think.open) && !text.any_marked(end.size() - think.open.size(), end.size());
  const bool closed = end.ends_with(think.close) || !begun.empty();
  if (opened && thinking == false) text.append(fmt::format("\n{}\n\n", think.close));  // the template has no switch
  text.append(begun, TextSource::user);
  using enum ReplyParser::Start;
  Rendered rendered{tokenize(text), closed || (opened && thinking == false) ? answer : opened ? reasoning : either};

  // Templates may add a system prompt of their own, so it is found as whatever precedes the first user's words.
  messages.resize(!messages.empty() && messages.front().role == Role::system ? 1 : 0);
  messages.push_back({Role::user});
  Request& request = rendered.request;
  request.system_tokens =
      shared_prefix(request.prompt, tokenize(render_messages(chat, messages, Tail::open_reply, thinking)).prompt);
  return rendered;
}

MarkedText ChatRenderer::render_messages(const Chat& chat, const std::vector<Message>& messages, Tail tail,
                                         std::optional<bool> thinking) const {
  try {
    return chat_text(template_, traits_, chat, messages, tail, thinking);
  } catch (const Error& error) {
    // The template may have a rule that the probe did not meet.
    TemplateTraits strict = traits_;
    strict.turns = strict.turns_with_tools = {};
    try {
      return chat_text(template_, strict, chat, messages, tail, thinking);
    } catch (const Error&) {
      throw Refusal::because("the chat template cannot render this conversation", "messages", error.what());
    }
  }
}

// A message ends with a token that would end a reply, and no text around such a token changes how it is cut.
Request ChatRenderer::tokenize(const MarkedText& text) const {
  Request request{tokenizer_.with_bos(tokenizer_.encode(text))};
  for (size_t i = 0; i < request.prompt.size(); ++i) {
    if (tokenizer_.ends_generation(request.prompt[i])) request.borders.push_back(static_cast<int>(i) + 1);
  }
  request.stable_tokens = request.borders.empty() ? 0 : request.borders.back();
  return request;
}

std::optional<Request> ChatRenderer::next_turn(const Chat& chat, Message reply) const {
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

  Request request;
  try {
    request = tokenize(render_messages(chat, messages, Tail::nothing, thinking_for(chat)));
  } catch (const Refusal&) {
    return {};  // predicting the next turn must not fail this one
  }
  if (request.borders.size() < 2) return {};
  request.borders.pop_back();
  request.stable_tokens = request.borders.back();
  request.prompt.resize(request.stable_tokens);
  return request;
}

}  // namespace tidepool::service
