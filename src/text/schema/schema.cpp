#include "text/schema/schema.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>

#include "base/error.h"
#include "base/json_parser.h"
#include "base/printable.h"
#include "text/schema/formats.h"
#include "text/schema/references.h"

namespace tidepool::schema {

// A schema that names no draft is read as the newest, and may use older spellings too.
enum class Draft : uint8_t { four, six, seven, later };

namespace {

constexpr size_t kMostPatternBytes = 16 << 20;  // (ab){1,3000} alone takes some 100 KiB

Draft draft_of(const Json& root) {
  const std::string uri = string_member(root, "$schema");
  if (uri.starts_with("http://json-schema.org/draft-04/schema")) return Draft::four;
  if (uri.starts_with("http://json-schema.org/draft-06/schema")) return Draft::six;
  return uri.starts_with("http://json-schema.org/draft-07/schema") ? Draft::seven : Draft::later;
}

Draft first_draft_with(std::string_view keyword) {
  constexpr std::array<std::string_view, 3> kSix = {"const", "contains", "propertyNames"};
  constexpr std::array<std::string_view, 9> kLater = {"$dynamicRef",      "$recursiveRef",    "dependentRequired",
                                                      "dependentSchemas", "maxContains",      "minContains",
                                                      "prefixItems",      "unevaluatedItems", "unevaluatedProperties"};
  if (std::ranges::count(kSix, keyword) > 0) return Draft::six;
  if (keyword == "if") return Draft::seven;
  return std::ranges::count(kLater, keyword) > 0 ? Draft::later : Draft::four;
}

Types types_named(const Json& name) {
  static const std::map<Json, Types> kNames = {{"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger},
                                               {"number", kNumber}, {"string", kString},   {"array", kArray},
                                               {"object", kObject}};
  const auto found = kNames.find(name);
  if (found == kNames.end()) fail("{} is not a type", printable(name.dump()));
  return found->second;
}

}  // namespace

// Reads what the root leads to, one schema at a time.
class Document::Reader {
 public:
  Reader(const Json& root, Document& document, size_t& pattern_bytes)
      : document_(document),
        pattern_bytes_(pattern_bytes),
        draft_(draft_of(root)),
        references_(root, draft_ == Draft::later) {
    schema_at(root);
  }

  void read_all() {
    while (!unread_.empty()) {
      json_ = unread_.back();
      unread_.pop_back();
      Schema& schema = *known_[json_];
      read_references(schema);
      if (draft_ < Draft::later && !schema.all_of.empty()) continue;  // these drafts ignore what stands beside $ref
      read_values(schema);
      read_scalars(schema);
      read_array(schema);
      read_object(schema);
      read_logic(schema);
    }
  }

 private:
  using Is = bool (Json::*)() const noexcept;

  const Schema* schema_at(const Json& json) {
    if (!json.is_object() && !json.is_boolean()) fail("{} stands where a schema should", printable(json.dump(), 40));
    Schema*& schema = known_[&json];
    if (schema != nullptr) return schema;
    schema = &document_.schemas_.emplace_back();
    if (json.is_object()) unread_.push_back(&json);
    if (json == false) schema->types = 0;
    return schema;
  }

  const Regex* regex(const std::string& source) {
    const auto [known, is_new] = document_.patterns_.try_emplace(source, source);
    if (is_new) pattern_bytes_ += known->second.compiled_bytes();
    if (pattern_bytes_ > kMostPatternBytes)
      fail("the patterns compile to over {} MiB; use fewer, or smaller counts in them", kMostPatternBytes >> 20);
    return &known->second;
  }

  // Null if the keyword is absent, or unknown to the draft.
  const Json* find(const char* keyword) const {
    const auto found = json_->find(keyword);
    return found == json_->end() || draft_ < first_draft_with(keyword) ? nullptr : &*found;
  }

  // Some generators write null for a keyword that is not set.
  const Json* find(const char* keyword, Is is, const char* what) const {
    const Json* value = find(keyword);
    if (value == nullptr || value->is_null()) return nullptr;
    if (!(value->*is)()) fail("{} must be {}", keyword, what);
    return value;
  }

  const Json& members(const char* keyword) const {
    static const Json kNone = Json::object();
    const Json* value = find(keyword, &Json::is_object, "an object");
    return value != nullptr ? *value : kNone;
  }

  const Schema* child(const char* keyword) {
    const Json* value = find(keyword);
    return value == nullptr || value->is_null() ? nullptr : schema_at(*value);
  }

  Schemas children(const char* keyword) {
    Schemas schemas;
    if (const Json* list = find(keyword, &Json::is_array, "a list")) {
      for (const Json& each : *list) schemas.push_back(schema_at(each));
    }
    return schemas;
  }

  std::optional<Number> number(const char* keyword) const {
    const Json* value = find(keyword, &Json::is_number, "a number");
    return value != nullptr ? std::optional(number_of(*value)) : std::nullopt;
  }

  void read_counts(const char* least, const char* most, Counts& counts) const {
    const auto count = [](Number value) { return static_cast<size_t>(std::clamp<Number>(value, 0, SIZE_MAX)); };
    if (const std::optional<Number> value = number(least)) counts.least = count(std::ceil(*value));
    if (const std::optional<Number> value = number(most)) {
      if (*value < 0) fail("{} must be 0 or more", most);
      counts.most = count(*value);
    }
  }

  // `inward` is the end of the range that lies opposite.
  void read_bound(const char* inclusive, const char* exclusive, Number& bound, Number inward) const {
    bound = number(inclusive).value_or(bound);
    if (const Json* flag = find(exclusive); flag != nullptr && flag->is_boolean()) {
      if (*flag == true && number(inclusive)) bound = std::nextafter(bound, inward);
    } else if (const std::optional<Number> value = number(exclusive)) {
      const Number inside = std::nextafter(*value, inward);
      bound = inward > 0 ? std::max(bound, inside) : std::min(bound, inside);
    }
  }

  static std::vector<std::string> names(const Json& list) {
    if (!std::ranges::all_of(list, &Json::is_string)) fail("{} must list names", printable(list.dump(), 40));
    return list.get<std::vector<std::string>>();
  }

  void read_references(Schema& schema) {
    for (const char* keyword : {"$ref", "$dynamicRef", "$recursiveRef"}) {
      const Json* reference = find(keyword, &Json::is_string, "a string");
      if (reference == nullptr) continue;
      if (keyword != std::string_view("$ref") && references_.has_rival_anchors())
        fail("{} is served only where no two dynamic anchors have the same name", keyword);
      schema.all_of.push_back(schema_at(references_.resolve(*json_, reference->get<std::string>())));
    }
  }

  void read_values(Schema& schema) const {
    if (const Json* type = find("type"); type != nullptr && !type->is_null()) {
      schema.types = 0;
      for (const Json& name : *type) schema.types |= types_named(name);
      schema.integers_have_no_point = draft_ == Draft::four && (schema.types & kNumber) == kInteger;
    }
    if (const Json* values = find("enum", &Json::is_array, "a list")) {
      schema.values = values->get<std::vector<Json>>();
      std::sort(schema.values->begin(), schema.values->end());
    }
    if (const Json* value = find("const")) {
      const bool listed = !schema.values || std::binary_search(schema.values->begin(), schema.values->end(), *value);
      schema.values = std::vector<Json>(listed ? 1 : 0, *value);
    }
    const auto fits = [&](const Json& value) { return (schema.types & type_of(value, false)) != 0; };
    if (schema.values && std::ranges::none_of(*schema.values, fits)) schema.types = 0;
  }

  void read_scalars(Schema& schema) {
    read_bound("minimum", "exclusiveMinimum", schema.range.least, Numbers().most);
    read_bound("maximum", "exclusiveMaximum", schema.range.most, Numbers().least);
    if (const std::optional<Number> step = number("multipleOf")) {
      if (*step <= 0) fail("multipleOf must be above 0");
      schema.multiple_of = *step;
    }
    read_counts("minLength", "maxLength", schema.length);
    if (const Json* pattern = find("pattern", &Json::is_string, "a string"))
      schema.pattern = regex(pattern->get<std::string>());
    schema.format = format_pattern(string_member(*json_, "format"));
  }

  void read_array(Schema& schema) {
    const bool tuple = member(*json_, "items").is_array();
    schema.first_items = children(tuple ? "items" : "prefixItems");
    schema.other_items = child(tuple ? "additionalItems" : "items");
    schema.unevaluated_items = child("unevaluatedItems");
    schema.contains = child("contains");
    read_counts("minContains", "maxContains", schema.contained);
    read_counts("minItems", "maxItems", schema.item_count);
    const Json* unique = find("uniqueItems", &Json::is_boolean, "true or false");
    schema.unique = unique != nullptr && *unique == true;
  }

  void read_object(Schema& schema) {
    if (find("properties") != nullptr) schema.properties.emplace();
    for (const auto& entry : members("properties").items())
      schema.properties->emplace(entry.key(), schema_at(entry.value()));
    for (const auto& entry : members("patternProperties").items())
      schema.pattern_properties.emplace_back(regex(entry.key()), schema_at(entry.value()));
    schema.other_properties = child("additionalProperties");
    schema.unevaluated_properties = child("unevaluatedProperties");
    schema.property_names = child("propertyNames");
    read_counts("minProperties", "maxProperties", schema.property_count);
    // Draft 3's `required: true` lives on in schemas of tools, where it says nothing.
    if (!member(*json_, "required").is_boolean()) {
      if (const Json* required = find("required", &Json::is_array, "a list")) schema.required = names(*required);
    }
    for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) {
      for (const auto& entry : members(keyword).items()) {
        const Json& value = entry.value();
        schema.dependents.emplace_back(
            entry.key(),
            value.is_array() ? &document_.schemas_.emplace_back(Schema{.required = names(value)}) : schema_at(value));
      }
    }
  }

  void read_logic(Schema& schema) {
    for (const Schema* part : children("allOf")) schema.all_of.push_back(part);
    schema.any_of = children("anyOf");
    schema.one_of = children("oneOf");
    if (member(*json_, "anyOf") == Json::array() || member(*json_, "oneOf") == Json::array()) schema.types = 0;
    schema.negated = child("not");
    if (const Json& negated = member(*json_, "not"); negated == Json::object() || negated == true) schema.types = 0;
    schema.condition = child("if");
    if (schema.condition == nullptr) return;
    schema.if_true = child("then");
    schema.if_false = child("else");
  }

  Document& document_;
  size_t& pattern_bytes_;
  Draft draft_;
  References references_;
  std::unordered_map<const Json*, Schema*> known_;
  std::vector<const Json*> unread_;
  const Json* json_ = nullptr;  // that is being read
};

Document::Document(std::string_view text, size_t& pattern_bytes) {
  Json root;
  try {
    root = parse_json<Json>(text);
  } catch (const JsonError& error) {
    fail("it {}", error.what());
  }
  Reader(root, *this, pattern_bytes).read_all();
}

Types type_of(const Json& value, bool integers_have_no_point) {
  if (value.is_number_float())
    return !integers_have_no_point && std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_number()) return kInteger;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_boolean() ? kBoolean : kNull;
}

Number number_of(const Json& value) {
  if (value.is_number_float()) return value.get<double>();
  return value.is_number_unsigned() ? static_cast<Number>(value.get<uint64_t>()) : value.get<int64_t>();
}

}  // namespace tidepool::schema
