#include "service/messages.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_members.h"

namespace tidepool::service {
namespace {

// Claude Code's holds a value that changes with every request, and means nothing to the model.
std::string without_billing_line(std::string text) {
  constexpr std::string_view kStart = "x-anthropic-billing-header:";
  for (size_t at = 0; (at = text.find(kStart, at)) != std::string::npos;) {
    if (at == 0 || text[at - 1] == '\n') {
      text.erase(at, std::min(text.find_first_not_of("\r\n", text.find('\n', at)), text.size()) - at);
    } else {
      ++at;
    }
  }
  return text;
}

}  // namespace

void add_paragraph(std::string& text, std::string_view more, std::string_view gap) {
  if (!text.empty() && !more.empty()) text += gap;
  text += more;
}

std::vector<Message> tidy(const std::vector<Message>& messages) {
  std::vector<Message> result;
  bool leading = true;
  for (const Message& message : messages) {
    leading &= message.role == Role::system;
    if (message.role != Role::system) {
      result.push_back(message);
    } else if (const std::string text = without_billing_line(message.content); !text.empty()) {
      if (result.empty() || result.back().role == Role::assistant)
        result.push_back({leading ? Role::system : Role::user});
      add_paragraph(result.back().content, text);
    }
  }
  return result;
}

std::vector<Tool> callable_tools(const Chat& chat) {
  std::vector<Tool> tools;
  std::ranges::copy_if(chat.tools, std::back_inserter(tools), [&](const Tool& tool) {
    return !chat.allowed_tools || chat.allowed_tools->contains(tool.name);
  });
  return tools;
}

nlohmann::ordered_json message_json(const Message& message) {
  nlohmann::ordered_json result = {{"role", name_of(message.role)}, {"content", message.content}};
  if (!message.reasoning.empty()) result["reasoning_content"] = message.reasoning;
  if (message.role == Role::tool) result["tool_call_id"] = message.call_id;
  for (const auto& [id, name, arguments] : message.calls)
    list_member(result, "tool_calls")
        .push_back({{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}});
  return result;
}

nlohmann::ordered_json tool_json(const Tool& tool) {
  const auto parameters = nlohmann::ordered_json::parse(tool.parameters);
  return {{"type", "function"},
          {"function", {{"name", tool.name}, {"description", tool.description}, {"parameters", parameters}}}};
}

}  // namespace tidepool::service
