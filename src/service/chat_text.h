#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "service/query.h"
#include "service/turns.h"
#include "text/chat_template.h"

namespace tidepool::service {

// What a template does. What it leaves out is written into the messages' text. By default it needs no help.
struct TemplateTraits {
  bool chats = true;
  bool needs_tool_list = false;  // even an empty one
  bool shows_system = true;
  bool shows_tools = true;
  bool shows_calls = true;
  bool shows_results = true;
  bool explains_calls = true;  // beside the client's own system prompt too
  TurnRules turns = TurnRules::lenient();
  TurnRules turns_with_tools = TurnRules::lenient();
  CallSyntax syntax = CallSyntax::tagged_json;
  std::string_view spelled_end;  // of the turn, for models that sometimes write that token as text

  bool thinks = false;
  Tags think = kThinkTags.front();
  const char* thinking_switch = "enable_thinking";
  std::array<std::string_view, kEffortNames.size()> efforts;  // its reasoning_effort for each of ours, if it has any
  bool switches_by_effort = false;                            // "none" turns thinking off
};

// The prompt for tidy `messages`, which stand in for the chat's own. Throws Error.
MarkedText chat_text(const ChatTemplate& chat_template, const TemplateTraits& traits, const Chat& chat,
                     std::vector<Message> messages, Tail tail, std::optional<bool> thinking);

}  // namespace tidepool::service
