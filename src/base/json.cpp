#include "base/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

namespace tidepool {

JsonExtent measure_json(std::string_view text) {
  JsonExtent extent;
  std::vector<int> keys = {0};  // of each open container
  bool in_string = false;
  for (size_t at = 0; at < text.size() && extent.depth <= kDeepestJson; ++at) {
    const char c = text[at];
    if (c == '\\') {
      ++at;
    } else if (c == '"' || in_string) {
      in_string ^= c == '"';
    } else if (c == '{' || c == '[') {
      extent.depth = std::max(extent.depth, static_cast<int>(keys.size()));
      keys.push_back(0);
      ++extent.containers;
    } else if ((c == '}' || c == ']') && keys.size() > 1) {
      keys.pop_back();
    } else if (c == ':') {
      extent.most_keys = std::max(extent.most_keys, ++keys.back());
    } else if (c == ',') {
      ++extent.commas;
    }
  }
  return extent;
}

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
