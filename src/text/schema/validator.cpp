#include "text/schema/validator.h"

#include <algorithm>
#include <utility>

#include "text/schema/number_rule.h"

namespace tidepool::schema {
namespace {

constexpr int kDeepestValidation = 512;
constexpr int kBytesPerStep = 16;
constexpr int kStepsPerSearch = 16;
constexpr int kStepsPerFailedSearch = 20'000;

class Validator {
 public:
  explicit Validator(int64_t& steps) : steps_(steps) {}

  bool follows(const Schema* schema, const Json& value) {
    Evaluated evaluated;
    return follows(schema, value, evaluated);
  }

  bool unsure() const { return unsure_ || steps_ < 0; }

 private:
  // The items or properties of a value that some keyword has looked at.
  using Evaluated = std::vector<const Json*>;

  // Adds to `evaluated` only if the value is valid.
  bool follows(const Schema* schema, const Json& value, Evaluated& evaluated) {
    if (schema == nullptr) return true;
    unsure_ = unsure_ || depth_ == kDeepestValidation;
    if (--steps_ < 0 || unsure_) return false;
    if ((schema->types & type_of(value, schema->integers_have_no_point)) == 0) return false;
    if (schema->values && !std::binary_search(schema->values->begin(), schema->values->end(), value)) return false;
    Evaluated own;
    ++depth_;
    const bool valid = (!value.is_number() || number_follows(*schema, number_of(value))) &&
                       (!value.is_string() || string_follows(*schema, value.get_ref<const std::string&>())) &&
                       (!value.is_array() || array_follows(*schema, value, own)) &&
                       (!value.is_object() || object_follows(*schema, value, own)) &&
                       logic_follows(*schema, value, own) && rest_follows(*schema, value, own);
    --depth_;
    if (valid) evaluated.insert(evaluated.end(), own.begin(), own.end());
    return valid;
  }

  void give_up_search() {
    unsure_ = true;
    steps_ -= kStepsPerFailedSearch;
  }

  static bool number_follows(const Schema& schema, Number number) {
    return schema.range.holds(number) && (schema.multiple_of == 0 || is_multiple(number, schema.multiple_of));
  }

  bool string_follows(const Schema& schema, const std::string& text) {
    steps_ -= std::ssize(text) / kBytesPerStep;
    if (!schema.length.holds(std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; })))
      return false;
    if (schema.pattern == nullptr) return true;
    steps_ -= kStepsPerSearch;
    const std::optional<bool> found = schema.pattern->search(text);
    if (!found) give_up_search();
    return found == true;
  }

  bool array_follows(const Schema& schema, const Json& array, Evaluated& evaluated) {
    if (!schema.item_count.holds(array.size())) return false;
    steps_ -= std::ssize(array);
    size_t contained = 0;
    for (size_t i = 0; i < array.size(); ++i) {
      const Schema* own = item_schema(schema, i);
      if (!follows(own, array[i])) return false;
      const bool counts = schema.contains != nullptr && follows(schema.contains, array[i]);
      contained += counts ? 1 : 0;
      if (own != nullptr || counts) evaluated.push_back(&array[i]);
    }
    if (schema.contains != nullptr && !schema.contained.holds(contained)) return false;
    if (!schema.unique) return true;
    std::vector<const Json*> items;
    for (const Json& item : array) items.push_back(&item);
    std::ranges::sort(items, [](const Json* a, const Json* b) { return *a < *b; });
    return std::ranges::adjacent_find(items, [](const Json* a, const Json* b) { return *a == *b; }) == items.end();
  }

  bool object_follows(const Schema& schema, const Json& object, Evaluated& evaluated) {
    steps_ -= std::ssize(schema.required) + std::ssize(schema.dependents);
    bool valid = schema.property_count.holds(object.size()) &&
                 std::ranges::all_of(schema.required, [&](const std::string& key) { return object.contains(key); });
    for (auto property = object.begin(); valid && property != object.end(); ++property) {
      steps_ -= 1 + kStepsPerSearch * std::ssize(schema.pattern_properties);
      const bool told = each_property_schema(schema, property.key(), [&](const Schema& own) {
        valid = valid && follows(&own, *property);
        evaluated.push_back(&*property);
      });
      if (!told) give_up_search();
      valid =
          valid && !unsure() && (schema.property_names == nullptr || follows(schema.property_names, property.key()));
    }
    return valid && std::ranges::all_of(schema.dependents, [&](const auto& dependent) {
             return !object.contains(dependent.first) || follows(dependent.second, object, evaluated);
           });
  }

  bool logic_follows(const Schema& schema, const Json& value, Evaluated& evaluated) {
    const auto holds = [&](const Schema* part) { return follows(part, value, evaluated); };
    // Every option is tried, since each that holds evaluates something.
    return std::ranges::all_of(schema.all_of, holds) &&
           (schema.any_of.empty() || std::ranges::count_if(schema.any_of, holds) > 0) &&
           (schema.one_of.empty() || std::ranges::count_if(schema.one_of, holds) == 1) &&
           (schema.negated == nullptr || !follows(schema.negated, value)) &&
           holds(holds(schema.condition) ? schema.if_true : schema.if_false);
  }

  bool rest_follows(const Schema& schema, const Json& value, Evaluated& evaluated) {
    const Schema* rest = value.is_array() ? schema.unevaluated_items : schema.unevaluated_properties;
    if (rest == nullptr || !value.is_structured()) return true;
    Evaluated before = std::exchange(evaluated, {});
    std::ranges::sort(before);
    return std::all_of(value.begin(), value.end(), [&](const Json& child) {
      evaluated.push_back(&child);
      return std::ranges::binary_search(before, &child) || follows(rest, child);
    });
  }

  int64_t& steps_;
  int depth_ = 0;
  bool unsure_ = false;
};

}  // namespace

bool is_valid(const Schemas& schemas, const Json& value, int64_t& steps) {
  Validator validator(steps);
  return std::ranges::all_of(schemas, [&](const Schema* schema) { return validator.follows(schema, value); }) &&
         !validator.unsure();
}

}  // namespace tidepool::schema
