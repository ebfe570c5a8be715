#include "text/schema/shapes.h"

#include <algorithm>
#include <cmath>

#include "text/schema/validator.h"
#include "text/unicode.h"

namespace tidepool::schema {
namespace {

// For one value, and as many again for its automata. Other requests may have to wait for them.
constexpr int64_t kMostStepsForValue = 4'000'000;
constexpr size_t kStepsPerShape = 400;  // or made-up schema, mostly for its memory
constexpr size_t kStepsPerWord = 24;
constexpr size_t kMostSharingBranches = 32;
constexpr int kMostAutomata = 32;  // for one value, since each takes time for every token

template <typename T>
void sort_uniquely(std::vector<T>& items) {
  std::sort(items.begin(), items.end());
  items.erase(std::unique(items.begin(), items.end()), items.end());
}

// Sorts `words` too.
TextRule one_of_words(std::vector<std::string>& words) {
  sort_uniquely(words);
  TextRule rule{.words = std::vector<std::u32string>(words.size())};
  for (size_t i = 0; i < words.size(); ++i) {
    for (std::string_view rest = words[i]; !rest.empty(); rest.remove_prefix(first_character(rest).size))
      (*rule.words)[i] += first_character(rest).code;
  }
  return rule;
}

bool admits_nothing(const Schema* schema) { return schema != nullptr && schema->types == 0; }

// A key on which a pattern gives no answer is admitted `nothing`.
Schemas property_schemas(const Schemas& parts, const std::string& key, const Schema* nothing, int64_t& steps) {
  Schemas schemas;
  for (const Schema* part : parts) {
    if (!each_property_schema(*part, key, steps, [&](const Schema& schema) { schemas.push_back(&schema); }))
      return {nothing};
  }
  return schemas;
}

size_t key_count(const Schema& part) { return part.required.size() + (part.properties ? part.properties->size() : 0); }

bool has_patterns(const Schema* part) { return !part->pattern_properties.empty(); }

bool says_yes(const Schema* schema) { return schema != nullptr && !admits_nothing(schema); }

// Whether an object is to have no keys but those that are listed or have a pattern, although additionalProperties does
// not say so. A schema that lists properties and is silent on others admits them, but its author expects none, and a
// model that may invent keys might never come to the listed ones, or to an end.
bool is_closed(const Schemas& parts, bool arguments) {
  const auto offered = [](const auto& property) { return !admits_nothing(property.second); };
  bool lists = false, sealed = false, wants_more = false;
  for (const Schema* part : parts) {
    if (part->other_properties != nullptr || says_yes(part->unevaluated_properties)) return false;
    lists = lists || (part->properties && (arguments || std::ranges::any_of(*part->properties, offered)));
    sealed = sealed || part->unevaluated_properties != nullptr;
    wants_more = wants_more || has_patterns(part) || part->property_names != nullptr || part->property_count.least > 1;
  }
  return sealed || (lists && !wants_more);
}

}  // namespace

const Choices& Shapes::of(Schemas schemas, Role role) {
  const int64_t granted = steps_ = automaton_steps_ = std::min(kMostStepsForValue, all_steps_);
  const Choices& choices = work_out(std::move(schemas), role);
  all_steps_ -= (granted - steps_) + (granted - automaton_steps_);
  return choices;
}

const Choices& Shapes::work_out(Schemas schemas, Role role) {
  std::erase(schemas, nullptr);
  sort_uniquely(schemas);
  const auto [known, is_new] = known_.try_emplace(std::move(schemas));
  if (!is_new) return known->second;
  Choices choices;
  Schemas lists;
  const std::vector<Branch> branches = brancher_.branches(known->first, steps_);
  const Schema* shared = branches.size() > 1 && branches.size() <= kMostSharingBranches ? all_keys(branches) : nullptr;
  for (const Branch& branch : branches) {
    const auto list = std::ranges::find_if(branch.parts, [](const Schema* part) { return part->values.has_value(); });
    if (list == branch.parts.end()) {
      add_branch(choices, branch, known->first, branch.whole && is_closed(branch.parts, role == Role::arguments),
                 shared);
    } else {
      lists.push_back(*list);
    }
  }
  sort_uniquely(lists);
  add_values(choices, lists, known->first);
  return known->second = steps_ >= 0 ? std::move(choices) : unsteered(branches, known->first);
}

Choices Shapes::unsteered(const std::vector<Branch>& branches, const Schemas& schemas) const {
  Types types = 0;
  for (const Branch& branch : branches) types |= branch.types;
  Choices choices;
  for (const Shape& shape : *anything_) {
    if ((shape.type & types) != 0) choices.emplace_back(shape).check = &schemas;
  }
  return choices;
}

// A key that one branch lists is no invention in another.
const Schema* Shapes::all_keys(const std::vector<Branch>& branches) {
  const Schema* anything = brancher_.keep({});
  std::map<std::string, const Schema*> keys;
  for (const Branch& branch : branches) {
    for (const Schema* part : branch.parts) {
      if (!afford(kStepsPerWord * key_count(*part))) return nullptr;
      for (const std::string& key : part->required) keys.emplace(key, anything);
      if (!part->properties) continue;
      for (const auto& [key, property] : *part->properties) keys.emplace(key, anything);
    }
  }
  return brancher_.keep({.properties = std::move(keys)});
}

void Shapes::add_values(Choices& choices, const Schemas& lists, const Schemas& schemas) {
  const auto only = [&](const Json& value) { return brancher_.keep({.values = std::vector<Json>(1, value)}); };
  std::vector<Json> values;
  for (const Schema* list : lists) {
    if (!afford(kStepsPerWord * list->values->size())) return;
    values.insert(values.end(), list->values->begin(), list->values->end());
  }
  sort_uniquely(values);
  std::vector<std::string> words;
  for (const Json& value : values) {
    if (!is_valid(schemas, value, steps_)) continue;
    if (!afford(value.is_string() ? value.get_ref<const std::string&>().size() : kStepsPerShape * value.size())) return;
    if (value.is_string()) {
      words.push_back(value.get<std::string>());
    } else if (value.is_number()) {
      const Numbers range{number_of(value), number_of(value)};
      choices.push_back({.type = kNumber,
                         .constant = std::make_optional(value),
                         .number = NumberRule(range, 0, !value.is_number_float())});
    } else if (!value.is_structured()) {
      choices.push_back({.type = value.is_null() ? kNull : kBoolean, .constant = std::make_optional(value)});
    } else {
      Schema same{.item_count{value.size(), value.size()}, .other_properties = nothing_};
      same.properties.emplace();
      for (const auto& entry : value.items()) {
        if (value.is_array()) same.first_items.push_back(only(entry.value()));
        if (value.is_object()) same.properties->emplace(same.required.emplace_back(entry.key()), only(entry.value()));
      }
      add_branch(choices, {{brancher_.keep(std::move(same))}, value.is_array() ? kArray : kObject}, schemas,
                 /*closed=*/false, /*shared=*/nullptr);
    }
  }
  if (!words.empty()) choices.push_back({.type = kString, .text = one_of_words(words)});
}

void Shapes::add_branch(Choices& choices, const Branch& branch, const Schemas& schemas, bool closed,
                        const Schema* shared) {
  const auto add = [&](Types type, const auto& make) {
    if ((branch.types & type) == 0 || !afford(kStepsPerShape + branch.parts.size())) return;
    Shape shape{.type = type, .parts = branch.parts};
    bool exact = branch.exact;
    if (!make(shape, exact)) return;
    shape.check = exact ? nullptr : &schemas;
    choices.push_back(std::move(shape));
  };
  for (const Json& value : {Json(), Json(false), Json(true)})
    add(value.is_null() ? kNull : kBoolean, [&](Shape& shape, bool&) { return shape.constant.emplace(value), true; });
  add(kNumber, [&](Shape& shape, bool& exact) { return make_number(shape, branch.types, exact); });
  add(kString, [&](Shape& shape, bool& exact) {
    const auto has_automaton = [](const Shape& other) { return other.text.automaton != nullptr; };
    return make_string(shape, std::ranges::count_if(choices, has_automaton) < kMostAutomata, exact);
  });
  add(kArray, [&](Shape& shape, bool& exact) { return make_array(shape, exact); });
  add(kObject, [&](Shape& shape, bool& exact) {
    if (closed && shared != nullptr) shape.parts.push_back(shared);
    return make_object(shape, closed, exact);
  });
}

bool Shapes::make_number(Shape& shape, Types types, bool& exact) {
  const bool integer = (types & kFraction) == 0;
  Numbers range;
  Number step = 0;
  for (const Schema* part : shape.parts) {
    range.narrow(part->range);
    if (part->multiple_of == 0) continue;
    const bool usable = step == 0 && (!integer || std::trunc(part->multiple_of) == part->multiple_of);
    if (usable) step = part->multiple_of;
    exact = exact && usable;
  }
  shape.number = NumberRule(range, step, integer);
  return !shape.number.empty();
}

bool Shapes::make_string(Shape& shape, bool steered, bool& exact) {
  Counts length;
  std::vector<std::string_view> patterns;
  std::string_view format;
  for (const Schema* part : shape.parts) {
    length.narrow(part->length);
    if (part->pattern != nullptr) patterns.push_back(part->pattern->source());
    if (!part->format.empty()) format = part->format;
  }
  const auto is_exact = [](const TextRule& rule) { return rule.automaton == nullptr || rule.automaton->exact(); };
  shape.text = steered ? text_rule(length, patterns) : TextRule{.length = length};
  exact = exact && is_exact(shape.text) && (steered || patterns.empty());
  if (steered && !format.empty()) {
    // A format gives way where it cannot be had together with the rest.
    patterns.push_back(format);
    const TextRule both = text_rule(length, patterns);
    if (!both.empty() && (is_exact(both) || !is_exact(shape.text))) shape.text = both;
  }
  return !shape.text.empty();
}

TextRule Shapes::text_rule(Counts length, const std::vector<std::string_view>& patterns) {
  if (patterns.empty()) return {.length = length};
  const Automaton& automaton = automata_.try_emplace(patterns, patterns, automaton_steps_).first->second;
  length.narrow(automaton.length());
  return {.automaton = &automaton, .length = length};
}

bool Shapes::make_array(Shape& shape, bool& exact) {
  size_t positions = 0;
  for (const Schema* part : shape.parts) {
    shape.count.narrow(part->item_count);
    if (admits_nothing(part->other_items)) shape.count.narrow({0, part->first_items.size()});
    shape.unique = shape.unique || part->unique;
    positions = std::max(positions, part->first_items.size());
    exact = exact && part->contains == nullptr && part->unevaluated_items == nullptr;
  }
  const auto some = [&](const auto& has) { return std::ranges::any_of(shape.parts, has); };
  const auto evaluates_more = [](const Schema* part) {
    return part->other_items != nullptr || part->contains != nullptr || says_yes(part->unevaluated_items) ||
           !part->any_of.empty();
  };
  if (some([](const Schema* part) { return admits_nothing(part->unevaluated_items); }) && !some(evaluates_more))
    shape.count.narrow({0, positions});
  shape.children.resize(positions + 1);
  return afford(positions) && !shape.count.empty();
}

// `closed` leaves it no keys but those that some part lists or has a pattern for.
bool Shapes::make_object(Shape& shape, bool closed, bool& exact) {
  std::vector<std::string> required;
  Schemas names;
  for (const Schema* part : shape.parts) {
    if (!afford(kStepsPerWord * key_count(*part))) return false;
    shape.count.narrow(part->property_count);
    required.insert(required.end(), part->required.begin(), part->required.end());
    names.push_back(part->property_names);
    exact = exact && part->unevaluated_properties == nullptr;
    if (!part->properties) continue;
    for (const auto& [key, property] : *part->properties) shape.keys.push_back(key);
  }
  sort_uniquely(required);
  shape.keys.insert(shape.keys.end(), required.begin(), required.end());
  add_other_keys(shape, closed);
  std::erase(names, nullptr);
  std::erase_if(shape.keys, [&](const std::string& key) {
    return !afford(key.size() + shape.parts.size()) ||
           std::ranges::any_of(property_schemas(shape.parts, key, nothing_, steps_), admits_nothing) ||
           !is_valid(names, key, steps_);
  });
  shape.text = one_of_words(shape.keys);
  for (const std::string& key : shape.keys) shape.required.push_back(std::ranges::binary_search(required, key));
  shape.required_count = static_cast<int>(std::ranges::count(shape.required, true));
  shape.count.narrow({required.size(), shape.other_keys.empty() ? shape.keys.size() : SIZE_MAX});
  shape.children.resize(shape.keys.size() + 1);
  return shape.required_count == std::ssize(required) && !shape.count.empty();
}

void Shapes::add_other_keys(Shape& object, bool closed) {
  Schemas names = {string_};
  for (const Schema* part : object.parts) names.push_back(part->property_names);
  const auto add = [&](const Schemas& schemas) {
    if (!afford(schemas.size())) return;
    for (const Shape& key : work_out(schemas, Role::value)) {
      if (!key.text.words) {
        object.other_keys.push_back(&key);
        continue;
      }
      for (const std::u32string& word : *key.text.words) {
        if (!afford(kStepsPerWord + word.size())) return;
        object.keys.emplace_back();
        for (const char32_t code : word) append_utf8(object.keys.back(), code);
      }
    }
  };
  const auto strict =
      std::ranges::find_if(object.parts, [](const Schema* part) { return admits_nothing(part->other_properties); });
  if (!closed && strict == object.parts.end()) return add(names);
  for (const Schema* part : closed ? object.parts : Schemas{*strict}) {
    for (const auto& [pattern, property] : part->pattern_properties) {
      if (!afford(kStepsPerShape)) return;
      names.push_back(brancher_.keep({.pattern = pattern}));
      if (!admits_nothing(property)) add(names);
      names.pop_back();
    }
  }
}

const Choices& Shapes::of_item(const Shape& array, size_t index) {
  const Choices*& child = array.children[std::min(index, array.children.size() - 1)];
  if (child != nullptr) return *child;
  Schemas schemas;
  for (const Schema* part : array.parts) schemas.push_back(item_schema(*part, index));
  return *(child = &of(std::move(schemas)));
}

const Choices& Shapes::of_listed(const Shape& object, int key) { return of_property(object, key, object.keys[key]); }

const Choices& Shapes::of_other(const Shape& object, const std::string& key, int64_t& steps) {
  const auto lists = [&](const Schema* part) { return part->properties && part->properties->contains(key); };
  if (std::ranges::none_of(object.parts, has_patterns) && std::ranges::none_of(object.parts, lists))
    return of_property(object, object.keys.size(), key);
  Schemas schemas = property_schemas(object.parts, key, nothing_, steps);
  return steps >= 0 ? of(std::move(schemas)) : *anything_;
}

const Choices& Shapes::of_property(const Shape& object, size_t slot, const std::string& key) {
  const Choices*& child = object.children[slot];
  int64_t steps = kMostStepsForValue;
  if (child == nullptr) child = &of(property_schemas(object.parts, key, nothing_, steps));
  return *child;
}

}  // namespace tidepool::schema
