#pragma once

#include <map>
#include <string>
#include <vector>

#include "text/schema/branches.h"
#include "text/schema/number_rule.h"
#include "text/schema/text_rule.h"

namespace tidepool::schema {

struct Shape;

// A value takes one of these shapes.
using Choices = std::vector<Shape>;

// What a schema asks of values of one type, in the form in which it can be enforced while they are written.
struct Shape {
  Types type = kNull;              // one type, or kNumber
  const Schemas* check = nullptr;  // set if the rest admits too much, so that the finished value must be validated
  std::optional<Json> constant;    // always of null and of a boolean
  NumberRule number;
  TextRule text;  // of an object, its words are the listed keys

  Schemas parts;  // that tell the schemas of items and properties
  Counts count;
  bool unique = false;

  std::vector<std::string> keys;  // like text.words
  std::vector<bool> required;     // of each
  int required_count = 0;
  std::vector<const Shape*> other_keys;

  mutable std::vector<const Choices*> children;  // as far as known: by key or index, and then one for all the others
};

// Works out shapes as values come to need them, so a large schema costs only what is used of it. They live as long as
// this does, and the schemas must too. A value whose shapes would take too much work gets those of any value of its
// types, with a check.
class Shapes {
 public:
  const Choices& of(Schemas schemas) { return of(std::move(schemas), Role::value); }
  // Objects only. Here an empty `properties` means no arguments, and not any.
  const Choices& of_arguments(const Schema& schema) {
    return of({&schema, brancher_.keep({.types = kObject})}, Role::arguments);
  }

  const Choices& of_item(const Shape& array, size_t index);
  const Choices& of_listed(const Shape& object, int key);
  // Matching the key with patterns is paid from `steps`. If they run out, any value will do.
  const Choices& of_other(const Shape& object, const std::string& key, int64_t& steps);

 private:
  enum class Role : uint8_t { value, arguments };

  const Choices& of(Schemas schemas, Role role);
  const Choices& of_property(const Shape& object, size_t slot, const std::string& key);

  // Within the steps that are left for the current value.
  const Choices& work_out(Schemas schemas, Role role);
  Choices unsteered(const std::vector<Branch>& branches, const Schemas& schemas) const;
  bool afford(size_t steps) { return (steps_ -= static_cast<int64_t>(steps)) >= 0; }

  const Schema* all_keys(const std::vector<Branch>& branches);
  void add_values(Choices& choices, const Schemas& lists, const Schemas& schemas);
  // An object that is `closed` has the keys of `shared` too.
  void add_branch(Choices& choices, const Branch& branch, const Schemas& schemas, bool closed, const Schema* shared);

  // Each fills in a shape from its parts, and says whether any value has it. It sets `exact` to false if need be.
  bool make_number(Shape& shape, Types types, bool& exact);
  bool make_string(Shape& shape, bool steered, bool& exact);
  bool make_array(Shape& shape, bool& exact);
  bool make_object(Shape& shape, bool closed, bool& exact);
  void add_other_keys(Shape& object, bool closed);
  TextRule text_rule(Counts length, const std::vector<std::string_view>& patterns);

  int64_t all_steps_ = 100'000'000;  // that are left, which bounds the memory too
  int64_t steps_ = 0;                // for the current value, like the next
  int64_t automaton_steps_ = 0;

  Brancher brancher_;
  std::map<Schemas, Choices> known_;
  std::map<std::vector<std::string_view>, Automaton> automata_;
  const Schema* string_ = brancher_.keep({.types = kString});
  const Schema* nothing_ = brancher_.keep({.types = 0});
  const Choices* anything_ = &of({});
};

}  // namespace tidepool::schema
