#include "text/schema/validator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "text/schema/number_rule.h"

namespace tidepool::schema {
namespace {

constexpr int kDeepestValidation = 512;
constexpr int kBytesPerStep = 16;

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
    const bool collected = collecting_;
    collecting_ = collected || schema->unevaluated_items != nullptr || schema->unevaluated_properties != nullptr;
    const bool valid = (!value.is_number() || number_follows(*schema, number_of(value))) &&
                       (!value.is_string() || string_follows(*schema, value.get_ref<const std::string&>())) &&
                       (!value.is_array() || array_follows(*schema, value, own)) &&
                       (!value.is_object() || object_follows(*schema, value, own)) &&
                       logic_follows(*schema, value, own) && rest_follows(*schema, value, own);
    collecting_ = collected;
    --depth_;
    if (valid) evaluated.insert(evaluated.end(), own.begin(), own.end());
    return valid;
  }

  bool number_follows(const Schema& schema, Number number) {
    if (!schema.range.holds(number)) return false;
    const Number step = schema.multiple_of;
    if (step == 0) return true;
    const bool multiple = is_multiple(number, step);
    if (std::trunc(step) != step) {
      // Many validators divide doubles, and find that 19.99 is no multiple of 0.01.
      const double quotient = static_cast<double>(number) / static_cast<double>(step);
      unsure_ = unsure_ || !std::isfinite(quotient) || multiple != (std::trunc(quotient) == quotient);
    }
    return multiple;
  }

  bool string_follows(const Schema& schema, const std::string& text) {
    steps_ -= std::ssize(text) / kBytesPerStep;
    if (!schema.length.holds(std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; })))
      return false;
    if (schema.pattern == nullptr) return true;
    const std::optional<bool> found = schema.pattern->search(text, steps_);
    unsure_ = unsure_ || !found;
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
      --steps_;
      const bool told = each_property_schema(schema, property.key(), steps_, [&](const Schema& own) {
        valid = valid && follows(&own, *property);
        evaluated.push_back(&*property);
      });
      unsure_ = unsure_ || !told;
      valid =
          valid && !unsure() && (schema.property_names == nullptr || follows(schema.property_names, property.key()));
    }
    return valid && std::ranges::all_of(schema.dependents, [&](const auto& dependent) {
             return !object.contains(dependent.first) || follows(dependent.second, object, evaluated);
           });
  }

  bool logic_follows(const Schema& schema, const Json& value, Evaluated& evaluated) {
    const auto holds = [&](const Schema* part) { return follows(part, value, evaluated); };
    // Each option that holds evaluates something. Trying all at every level of a recursive schema is exponential.
    const auto some_hold = [&](const Schemas& options) {
      return collecting_ ? std::ranges::count_if(options, holds) > 0 : std::ranges::any_of(options, holds);
    };
    return std::ranges::all_of(schema.all_of, holds) && (schema.any_of.empty() || some_hold(schema.any_of)) &&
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
  bool collecting_ = false;  // some enclosing schema asks what was evaluated
  bool unsure_ = false;
};

}  // namespace

bool is_valid(const Schemas& schemas, const Json& value, int64_t& steps) {
  Validator validator(steps);
  return std::ranges::all_of(schemas, [&](const Schema* schema) { return validator.follows(schema, value); }) &&
         !validator.unsure();
}

}  // namespace tidepool::schema
