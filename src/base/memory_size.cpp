#include "base/memory_size.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <fstream>

#include "base/control_group.h"

namespace tidepool {
namespace {

// The number after `key` in a file of "key number" lines, or the file's first if the key is empty.
std::optional<size_t> read_number(const std::filesystem::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

std::optional<size_t> parse_memory_size(std::string_view text) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number, std::chars_format::fixed);
  if (error != std::errc()) return {};
  std::string unit;
  for (const unsigned char c : text.substr(rest - text.data())) {
    if (c != ' ') unit += static_cast<char>(std::tolower(c));
  }
  const size_t power = unit.empty() ? 0 : std::string_view("bkmgt").find(unit[0]);
  const std::string suffix = unit.empty() ? "" : unit.substr(1);
  if (power == std::string_view::npos || !(suffix.empty() || (power > 0 && (suffix == "b" || suffix == "ib"))))
    return {};
  const double bytes = std::ldexp(number, 10 * static_cast<int>(power));
  return bytes >= 0 && bytes < 0x1p60 ? std::optional(static_cast<size_t>(bytes)) : std::nullopt;
}

std::string format_memory_size(size_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, unit > 0 && value < 100 ? 1 : 0, kUnits[unit]);
}

size_t available_host_memory(const std::filesystem::path& system) {
  const auto free_kib = static_cast<size_t>(sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE) / 1024);
  size_t available = read_number(system / "proc/meminfo", "MemAvailable:").value_or(free_kib) * 1024;
  for (const std::filesystem::path& group : control_groups(system)) {
    const size_t limit = read_number(group / "memory.max").value_or(SIZE_MAX);
    available = std::min(available, limit - std::min(limit, read_number(group / "memory.stat", "anon").value_or(0)));
  }
  return available;
}

}  // namespace tidepool
