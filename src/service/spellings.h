#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "service/query.h"

// The parts of a query that every front is given as words.
namespace tidepool::service {

// What a tool has for parameters if it declares none, and the schema of "any JSON object".
inline constexpr std::string_view kNoParameters = R"({"type": "object", "properties": {}})";
inline constexpr std::string_view kAnyObject = R"({"type": "object", "additionalProperties": true})";

// "developer" is the system and "function" a tool.
std::optional<Role> role_named(std::string_view name);
inline constexpr std::string_view kRoleNames = "system, developer, user, assistant or tool";

// "none" turns thinking off. A name that is not known counts as "high", since clients keep inventing them.
void set_effort(std::string_view name, Thinking& thinking);

// `object` is JSON. A template's own switch for thinking overrides the chat's. Throws Refusal.
void set_template_variables(std::string object, Chat& chat);

}  // namespace tidepool::service
