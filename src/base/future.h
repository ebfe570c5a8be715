#pragma once

#include <chrono>
#include <exception>
#include <future>

namespace tidepool {

template <typename Future>
bool is_ready(const Future& future, std::chrono::microseconds patience = {}) {
  return future.wait_for(patience) == std::future_status::ready;
}

// A task that threw or was dropped yields an empty value.
template <typename T>
T result_or_empty(std::future<T>& future) {
  try {
    return future.get();
  } catch (const std::exception&) {
    return {};
  }
}

}  // namespace tidepool
