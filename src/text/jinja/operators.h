#pragma once

#include <string_view>

#include "text/jinja/context.h"

// Python's operators, with Jinja's rules for undefined values.
namespace tidepool::jinja {

// One of ~ + - * / // % **.
Value arithmetic(Context& context, std::string_view symbol, const Value& left, const Value& right);
// One of == != < <= > >=, "in" and "not in".
bool compare(Context& context, std::string_view symbol, const Value& left, const Value& right);

bool equal(Context& context, const Value& left, const Value& right);
bool less(Context& context, const Value& left, const Value& right);

// Null if there is no such key.
const Value* find_key(Context& context, const Dict& dict, const Value& key);
void set_key(Context& context, Dict& dict, Value key, Value value);

}  // namespace tidepool::jinja
