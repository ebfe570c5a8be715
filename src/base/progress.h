#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace tidepool {

// Reports a long task, last with done == total. It may be empty. To cancel the task, throw from it.
using Progress = std::function<void(std::string_view task, uint64_t done, uint64_t total)>;

}  // namespace tidepool
