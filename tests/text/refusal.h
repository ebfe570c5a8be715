#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "base/error.h"

namespace tidepool {

// Whether `action` throws an Error of one line that holds `cause`.
inline testing::AssertionResult is_refused(const std::function<void()>& action, const std::string& cause) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    const bool fits = message.find(cause) != std::string::npos && message.find('\n') == std::string::npos;
    return testing::AssertionResult(fits) << "the message is: " << message;
  }
  return testing::AssertionFailure() << "nothing is thrown";
}

}  // namespace tidepool
