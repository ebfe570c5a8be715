#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace tidepool {

// Copying or printing a value recurses, and an object that keeps its keys in order searches them one by one.
inline constexpr int kDeepestJson = 64;
inline constexpr int kMostOrderedKeys = 4096;

// Null if `value` is no object or lacks the key.
const nlohmann::json& member(const nlohmann::json& value, std::string_view key);

// Empty if the member is not a string.
std::string string_member(const nlohmann::json& value, std::string_view key);

// On one line, with U+FFFD for bytes that are not UTF-8.
std::string dump(const nlohmann::ordered_json& value);

}  // namespace tidepool
