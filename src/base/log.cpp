#include "base/log.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <iterator>

#include "base/standard_streams.h"

namespace tidepool {
namespace {

constexpr std::array<std::string_view, 3> kPrefixes = {"", "warning: ", "error: "};

std::atomic<LogLevel> threshold = LogLevel::info;

}  // namespace

void set_log_threshold(LogLevel level) { threshold = level; }

void log(LogLevel level, std::string_view message) noexcept {
  log_formatted(level, "{}", fmt::make_format_args(message));
}

void log_formatted(LogLevel level, fmt::string_view format, fmt::format_args arguments) noexcept {
  if (level < threshold) return;
  try {
    fmt::memory_buffer line;  // on the stack, unless it is very long
    line.append(kPrefixes[static_cast<size_t>(level)]);
    fmt::vformat_to(std::back_inserter(line), format, arguments);
    // Messages quote names from files and arguments, which must not add lines or drive the terminal.
    std::replace_if(
        line.begin(), line.end(), [](unsigned char c) { return c < 0x20 || c == 0x7f; }, ' ');
    line.push_back('\n');
    write_standard_error({line.data(), line.size()});
  } catch (const std::exception&) {
    write_standard_error("warning: there was no memory for a line of the log\n");
  }
}

}  // namespace tidepool
