#pragma once

#include <cstddef>

#include "text/jinja/syntax.h"

namespace tidepool::jinja {

// `allowance` is the work that the template may do (see context.h). An Error gives the line and the cause.
MarkedText render(const Block& program, Variables variables, size_t allowance);

}  // namespace tidepool::jinja
