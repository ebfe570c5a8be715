#include "base/json.h"

#include <nlohmann/json.hpp>

namespace tidepool {

const nlohmann::json& member(const nlohmann::json& value, std::string_view key) {
  static const nlohmann::json kNull;
  const auto found = value.find(std::string(key));
  return found == value.end() ? kNull : *found;
}

std::string string_member(const nlohmann::json& value, std::string_view key) {
  const nlohmann::json& found = member(value, key);
  return found.is_string() ? found.get<std::string>() : std::string();
}

std::string dump(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace tidepool
