#pragma once

#include <cstdint>

#include "text/schema/schema.h"

namespace tidepool::schema {

// Whether the value is known to follow all the schemas. The work is taken from `steps`; if they run out, as they do
// for references that run in circles, or if validators would disagree, it is not known.
bool is_valid(const Schemas& schemas, const Json& value, int64_t& steps);

// Hands `visit` each schema that one property of an object must follow. Returns false if a pattern gave no answer.
template <typename Visit>
bool each_property_schema(const Schema& schema, const std::string& key, int64_t& steps, const Visit& visit) {
  bool named = false;
  if (schema.properties) {
    const auto found = schema.properties->find(key);
    named = found != schema.properties->end();
    if (named) visit(*found->second);
  }
  for (const auto& [pattern, matching] : schema.pattern_properties) {
    const std::optional<bool> found = pattern->search(key, steps);
    if (!found) return false;
    if (*found) visit(*matching);
    named = named || *found;
  }
  if (!named && schema.other_properties != nullptr) visit(*schema.other_properties);
  return true;
}

inline const Schema* item_schema(const Schema& schema, size_t index) {
  return index < schema.first_items.size() ? schema.first_items[index] : schema.other_items;
}

}  // namespace tidepool::schema
