#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "service/query.h"

namespace tidepool::service {

constexpr const char* name_of(Role role) {
  return std::array{"system", "user", "assistant", "tool"}[static_cast<size_t>(role)];
}

inline bool is_plain_reply(const Message& message) { return message.role == Role::assistant && message.calls.empty(); }

void add_paragraph(std::string& text, std::string_view more, std::string_view gap = "\n\n");

// Templates take one system message, first. A later one stays where it is, on the user's side. Billing lines go.
std::vector<Message> tidy(const std::vector<Message>& messages);

// Those that the chat allows.
std::vector<Tool> callable_tools(const Chat& chat);

// As OpenAI's chat protocol has them.
nlohmann::ordered_json message_json(const Message& message);
nlohmann::ordered_json tool_json(const Tool& tool);

}  // namespace tidepool::service
