#pragma once

#include <nlohmann/json.hpp>

// A member to add to, which is made if it is missing. nlohmann would turn a null into a container by itself, but it
// sets the type before it allocates, so a lack of memory there leaves a value whose destructor aborts.
namespace tidepool {

inline nlohmann::ordered_json& list_member(nlohmann::ordered_json& object, const char* key) {
  nlohmann::ordered_json& member = object[key];
  return member.is_null() ? member = nlohmann::ordered_json::array() : member;
}

inline nlohmann::ordered_json& object_member(nlohmann::ordered_json& object, const char* key) {
  nlohmann::ordered_json& member = object[key];
  return member.is_null() ? member = nlohmann::ordered_json::object() : member;
}

}  // namespace tidepool
