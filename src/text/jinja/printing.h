#pragma once

#include "text/jinja/context.h"

namespace tidepool::jinja {

// As Python's str(). The result is a string.
Value to_text(Context& context, const Value& value);

struct JsonStyle {
  Value indent;  // undefined: all on one line
  Value item_separator = make_text(", ");
  Value key_separator = make_text(": ");
  bool ascii_only = false;
  bool sort_keys = false;
};

// As Python's json.dumps().
MarkedText to_json(Context& context, const Value& value, const JsonStyle& style);

}  // namespace tidepool::jinja
