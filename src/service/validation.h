#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "service/query.h"

// What a query must satisfy on any model. The fronts check only that a value has the right type.
namespace tidepool::service {

// Both throw Refusal, naming the field as OpenAI's chat protocol does.
void validate(const Query& query);
void validate(const Prompt& prompt);

// The JSON object in a field of a query, if its depth and breadth are modest. Throws Refusal.
nlohmann::json parse_object(const char* field, std::string_view text);

// Empty if every syntax of calls can spell the name, and otherwise as "must be ...".
std::optional<std::string> complaint_about_tool_name(std::string_view name);

}  // namespace tidepool::service
