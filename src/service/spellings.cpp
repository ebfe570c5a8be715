#include "service/spellings.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/json.h"
#include "service/refusal.h"
#include "service/validation.h"

namespace tidepool::service {

std::optional<Role> role_named(std::string_view name) {
  if (name == "system" || name == "developer") return Role::system;
  if (name == "user") return Role::user;
  if (name == "assistant") return Role::assistant;
  if (name == "tool" || name == "function") return Role::tool;
  return {};
}

void set_effort(std::string_view name, Thinking& thinking) {
  if (name == "none") {
    thinking.enabled = false;
    return;
  }
  const auto* tier = std::ranges::find(kEffortNames, name == "minimal" ? "low" : name == "xhigh" ? "x-high" : name);
  thinking.effort = tier == kEffortNames.end() ? Effort::high : static_cast<Effort>(tier - kEffortNames.begin());
}

void set_template_variables(std::string object, Chat& chat) {
  const auto refusal = [](std::string_view key, std::string_view complaint) {
    const std::string field = fmt::format("chat_template_kwargs.{}", key);
    return Refusal::because(fmt::format("{} {}", field, complaint), field);
  };
  const nlohmann::json variables = parse_object("chat_template_kwargs", object);
  if (!member(variables, "tools").is_null())
    throw refusal("tools", "cannot be set here; send tools beside the messages");
  if (const nlohmann::json& on = member(variables, "thinking"); on.is_boolean()) chat.thinking.enabled = on.get<bool>();
  if (const nlohmann::json& on = member(variables, "enable_thinking"); !on.is_null()) {
    if (!on.is_boolean()) throw refusal("enable_thinking", "must be true or false");
    chat.thinking.enabled = on.get<bool>();
  }
  chat.template_variables = std::move(object);
}

}  // namespace tidepool::service
