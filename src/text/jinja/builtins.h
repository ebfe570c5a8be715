#pragma once

#include <span>
#include <string_view>

#include "text/jinja/context.h"

namespace tidepool::jinja {

using Builtin = Value (*)(const Call&);

struct NamedBuiltin {
  std::string_view name;
  Builtin run;
};

// These give null for an unknown name.
Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name);
Builtin find_method(Kind kind, std::string_view name);
Builtin find_global(std::string_view name);

// These fail on one.
Value apply_filter(std::string_view name, const Call& call);
bool apply_test(std::string_view name, const Call& call);

}  // namespace tidepool::jinja
