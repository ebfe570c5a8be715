#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string_view>
#include <utility>

namespace tidepool {

enum class LogLevel : uint8_t { info, warning, error };

// Messages go to standard error. Those below the threshold, which starts at info, are dropped.
void set_log_threshold(LogLevel level);
// Logging never throws, so that it can report a lack of memory.
void log(LogLevel level, std::string_view message) noexcept;
void log_formatted(LogLevel level, fmt::string_view format, fmt::format_args arguments) noexcept;

template <typename... Args>
void log_info(fmt::format_string<Args...> format, Args&&... args) {
  log_formatted(LogLevel::info, format, fmt::make_format_args(args...));
}

template <typename... Args>
void log_warning(fmt::format_string<Args...> format, Args&&... args) {
  log_formatted(LogLevel::warning, format, fmt::make_format_args(args...));
}

}  // namespace tidepool
