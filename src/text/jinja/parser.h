#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace tidepool::jinja {

// An Error gives the line and the cause. The tree is shallow enough to recurse over.
Block parse(std::string_view source);

}  // namespace tidepool::jinja
