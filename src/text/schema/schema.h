#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/schema/bounds.h"
#include "text/schema/regex.h"

// JSON Schema, from draft 4 to 2020-12: reading it, validating a value, and steering a model to write one.
namespace tidepool::schema {

using Json = nlohmann::json;

using Types = uint8_t;
inline constexpr Types kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16, kArray = 32, kObject = 64;
inline constexpr Types kNumber = kInteger | kFraction;
inline constexpr Types kAnyType = 127;

struct Schema;
using Schemas = std::vector<const Schema*>;

// The keywords of one schema, in one spelling for all drafts. The default admits any value, and so does a null pointer.
// References may run in circles.
struct Schema {
  Types types = kAnyType;                   // none for the schema `false`
  std::optional<std::vector<Json>> values;  // enum and const, sorted

  Numbers range;
  Number multiple_of = 0;
  bool integers_have_no_point = false;  // in draft 4, 1.0 is no integer

  Counts length;
  const Regex* pattern = nullptr;
  std::string_view format;  // as a pattern, which steers but does not validate

  Counts item_count;
  Schemas first_items;
  const Schema* other_items = nullptr;
  const Schema* unevaluated_items = nullptr;
  const Schema* contains = nullptr;
  Counts contained{.least = 1};
  bool unique = false;

  Counts property_count;
  std::optional<std::map<std::string, const Schema*>> properties;
  std::vector<std::pair<const Regex*, const Schema*>> pattern_properties;
  const Schema* other_properties = nullptr;
  const Schema* unevaluated_properties = nullptr;
  const Schema* property_names = nullptr;
  std::vector<std::string> required;
  std::vector<std::pair<std::string, const Schema*>> dependents;  // for the whole object, if it has the key

  Schemas all_of;  // with $ref
  Schemas any_of;
  Schemas one_of;
  const Schema* negated = nullptr;
  const Schema* condition = nullptr;
  const Schema* if_true = nullptr;
  const Schema* if_false = nullptr;

  bool operator==(const Schema&) const = default;
};

// Owns a schema and all that it refers to. Immutable.
class Document {
 public:
  // Throws Error if a keyword is malformed, or a reference leads out of the document or nowhere. The memory
  // of its patterns is added to `pattern_bytes`, which has one limit for all the documents that share it.
  Document(std::string_view text, size_t& pattern_bytes);
  Document(const Document&) = delete;
  Document& operator=(const Document&) = delete;

  const Schema& root() const { return schemas_.front(); }

 private:
  class Reader;

  std::deque<Schema> schemas_;
  std::map<std::string, Regex> patterns_;
};

Types type_of(const Json& value, bool integers_have_no_point);
Number number_of(const Json& value);

}  // namespace tidepool::schema
