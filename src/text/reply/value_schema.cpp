#include "text/reply/value_schema.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/json.h"

namespace tidepool {

ValueSchema::ValueSchema(std::string_view text) {
  const auto root = std::make_shared<const nlohmann::json>(nlohmann::json::parse(text, nullptr, false));
  *this = ValueSchema(root, {root.get()});
}

ValueSchema::ValueSchema(std::shared_ptr<const nlohmann::json> root, Nodes waiting) : root_(std::move(root)) {
  std::set<const nlohmann::json*> seen;  // references may run in circles
  while (!waiting.empty()) {
    const nlohmann::json& node = *waiting.back();
    waiting.pop_back();
    if (!node.is_object() || !seen.insert(&node).second) continue;
    nodes_.push_back(&node);
    for (const nlohmann::json& type : member(node, "type")) add_type(type.is_string() ? type.get<std::string>() : "");
    for (const nlohmann::json& value : member(node, "enum")) add_type(value.type_name());
    if (node.contains("const")) add_type(node["const"].type_name());
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      for (const nlohmann::json& option : member(node, key)) waiting.push_back(&option);
    }
    if (const std::string reference = string_member(node, "$ref"); reference.starts_with('#')) {
      try {
        waiting.push_back(&root_->at(nlohmann::json::json_pointer(reference.substr(1))));
      } catch (const nlohmann::json::exception&) {
        // A reference that leads nowhere says nothing.
      }
    }
  }
}

void ValueSchema::add_type(std::string_view name) {
  constexpr std::array<std::string_view, 6> kNames = {"null", "boolean", "number", "string", "array", "object"};
  const auto* found = std::ranges::find(kNames, name == "integer" ? "number" : name);
  if (found != kNames.end()) types_ |= bit(static_cast<Type>(found - kNames.begin()));
}

ValueSchema ValueSchema::property(std::string_view key) const {
  const bool listed = lists(key);
  Nodes found;
  for (const nlohmann::json* node : nodes_) {
    found.push_back(listed ? &member(member(*node, "properties"), key) : &member(*node, "additionalProperties"));
    if (listed) continue;
    for (const nlohmann::json& by_pattern : member(*node, "patternProperties")) found.push_back(&by_pattern);
  }
  return {root_, std::move(found)};
}

// The places of a tuple are not told apart.
ValueSchema ValueSchema::item() const {
  Nodes found;
  for (const nlohmann::json* node : nodes_) {
    for (const char* key : {"items", "prefixItems"}) {
      const nlohmann::json& items = member(*node, key);
      found.push_back(&items);
      for (size_t i = 0; items.is_array() && i < items.size(); ++i) found.push_back(&items[i]);
    }
  }
  return {root_, std::move(found)};
}

bool ValueSchema::lists_keys() const {
  return std::ranges::any_of(nodes_, [](const nlohmann::json* node) { return !member(*node, "properties").empty(); });
}

bool ValueSchema::lists(std::string_view key) const {
  return std::ranges::any_of(
      nodes_, [&](const nlohmann::json* node) { return !member(member(*node, "properties"), key).is_null(); });
}

std::vector<std::string> ValueSchema::required() const {
  std::vector<std::string> keys;
  for (const nlohmann::json* node : nodes_) {
    for (const nlohmann::json& key : member(*node, "required")) {
      if (key.is_string()) keys.push_back(key.get<std::string>());
    }
  }
  return keys;
}

std::vector<std::string_view> ValueSchema::choices() const {
  std::vector<std::string_view> strings;
  for (const nlohmann::json* node : nodes_) {
    for (const char* key : {"enum", "const"}) {
      for (const nlohmann::json& value : member(*node, key)) {
        if (value.is_string()) strings.emplace_back(value.get_ref<const std::string&>());
      }
    }
  }
  return strings;
}

}  // namespace tidepool
