#include "base/log.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <string>

#include "base/standard_streams.h"

namespace tidepool {
namespace {

constexpr std::array kPrefixes = {"", "warning: ", "error: "};

std::atomic<LogLevel> threshold = LogLevel::info;

}  // namespace

void set_log_threshold(LogLevel level) { threshold = level; }

void log(LogLevel level, std::string_view message) {
  if (level < threshold) return;
  // Messages quote names from files and arguments, which must not add lines or drive the terminal.
  std::string line(message);
  std::replace_if(
      line.begin(), line.end(), [](unsigned char c) { return c < 0x20 || c == 0x7f; }, ' ');
  write_standard_error(fmt::format("{}{}\n", kPrefixes[static_cast<size_t>(level)], line));
}

}  // namespace tidepool
