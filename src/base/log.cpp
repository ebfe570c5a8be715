#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>

namespace tidepool {
namespace {

constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};
constexpr std::array kPrefixes = {"", "warning: ", "error: "};

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("tidepool", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made.set_pattern("%v");
    return made;
  }();
  return instance;
}

}  // namespace

void set_log_threshold(LogLevel level) { logger().set_level(kLevels[static_cast<size_t>(level)]); }

void log(LogLevel level, std::string_view message) {
  // Messages quote names from files and arguments, which must not add lines or drive the terminal.
  std::string line(message);
  std::replace_if(
      line.begin(), line.end(), [](unsigned char c) { return c < 0x20 || c == 0x7f; }, ' ');
  const auto index = static_cast<size_t>(level);
  logger().log(kLevels[index], "{}{}", kPrefixes[index], line);
}

}  // namespace tidepool
