#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

#include "base/assert.h"

namespace tidepool {

// A failure that the user can mend. Its text is one line that names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace tidepool
