#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/memory_size.h"
#include "service/flags/flag_table.h"
#include "service/flags/values.h"

namespace tidepool::service {

// Adds flags to a table under one heading of the help. All complain in the same words: what they got, what they take.
class Flags {
 public:
  Flags(FlagTable& table, std::string heading) : table_(table), heading_(std::move(heading)) {}

  void custom(const std::string& names, const std::string& type, const std::string& help, const std::string& expected,
              const std::function<bool(const std::string&)>& store);
  // A flag that may be repeated.
  void list(const std::string& names, std::vector<std::string>& target, const std::string& type,
            const std::string& help);
  void toggle(const std::string& names, bool& target, const std::string& help);

  template <typename Target, typename Parse>
  void parsed(const std::string& names, Target& target, const std::string& type, const std::string& help,
              const std::string& expected, Parse parse) {
    custom(names, type, help, expected, [&target, parse](const std::string& text) {
      const auto value = parse(text);
      if (value) target = *value;
      return value.has_value();
    });
  }

  template <typename Target, typename T>
  void number(const std::string& names, Target& target, Range<T> range, const std::string& help) {
    parsed(names, target, std::is_integral_v<T> ? "N" : "X", help, range.describe(),
           [=](std::string_view text) { return parse_number(text, range.low, range.high); });
  }

  template <typename Target>
  void tokens(const std::string& names, Target& target, int low, const std::string& help) {
    parsed(names, target, "N", help, fmt::format("a number of tokens from {} to {}", low, kMaxTokens),
           [=](std::string_view text) { return parse_tokens(text, low); });
  }

  void size(const std::string& names, std::optional<size_t>& target, const std::string& help) {
    parsed(names, target, "SIZE", help, "a size such as 24G or 512M", parse_memory_size);
  }

  void on_off(const std::string& names, std::optional<bool>& target, const std::string& help) {
    parsed(names, target, "on|off", help, "on or off", [](std::string_view text) {
      return text == "on" || text == "off" ? std::optional(text == "on") : std::nullopt;
    });
  }

  template <typename Target>
  void text(const std::string& names, Target& target, const std::string& help) {
    parsed(names, target, "TEXT", help, "any text", [](const std::string& value) { return std::optional(value); });
  }

  template <typename Enum>
  void choice(const std::string& names, Enum& target, std::span<const std::string_view> choices,
              const std::string& help) {
    parsed(names, target, "NAME", fmt::format("{}: {} (default {})", help, listed(choices), name_of(target)),
           "one of " + listed(choices), [=](std::string_view text) { return parse_choice<Enum>(text, choices); });
  }

 private:
  FlagTable& table_;
  std::string heading_;
};

}  // namespace tidepool::service
