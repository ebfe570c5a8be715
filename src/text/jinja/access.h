#pragma once

#include <string_view>

#include "text/jinja/context.h"

// Reaching into values. What is missing is undefined; reaching into an undefined value is an Error.
namespace tidepool::jinja {

// object.name: a method before a key.
Value get_attribute(Context& context, const Value& object, std::string_view name);
// object[key]: a key before a method.
Value get_item(Context& context, const Value& object, const Value& key);
Value get_slice(Context& context, const Value& object, const Value& start, const Value& stop, const Value& step);

// The list that a loop would walk: items, characters or keys.
Value iterate(Context& context, const Value& iterable);
// (key, value) tuples.
List entries(Context& context, const Dict& dict);
int64_t length(Context& context, const Value& value);

// How many numbers range(start, stop, step) has.
uint64_t range_size(int64_t start, int64_t stop, int64_t step);

}  // namespace tidepool::jinja
