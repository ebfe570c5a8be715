#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/memory_size.h"

// CLI11 is slow to compile, so only arguments.cpp includes it.
namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace tidepool::cli {

inline constexpr int kMaxTokens = 1 << 24;

template <typename T>
std::optional<T> parse_number(std::string_view text, T low, T high) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool valid = error == std::errc() && end == text.data() + text.size() && value >= low && value <= high;
  return valid ? std::optional(value) : std::nullopt;
}

// 4096, or 4K.
inline std::optional<int> parse_tokens(std::string_view text, int low) {
  const int unit = text.ends_with('K') || text.ends_with('k') ? 1024 : 1;
  const std::optional<int> count = parse_number(text.substr(0, text.size() - (unit > 1 ? 1 : 0)), 0, kMaxTokens / unit);
  return count && *count * unit >= low ? std::optional(*count * unit) : std::nullopt;
}

template <typename Enum>
std::optional<Enum> parse_choice(std::string_view text, std::span<const std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), text);
  return found == names.end() ? std::nullopt : std::optional(static_cast<Enum>(found - names.begin()));
}

inline std::string listed(std::span<const std::string_view> names) { return fmt::format("{}", fmt::join(names, ", ")); }

// Items between commas.
template <typename T, typename Parse>
std::optional<std::vector<T>> parse_list(std::string_view text, const Parse& parse) {
  std::vector<T> items;
  for (size_t begin = 0; begin <= text.size();) {
    const size_t end = std::min(text.find(',', begin), text.size());
    const std::optional<T> item = parse(text.substr(begin, end - begin));
    if (!item) return {};
    items.push_back(*item);
    begin = end + 1;
  }
  return items;
}

// The same, sorted and without repeats.
template <typename T, typename Parse>
std::optional<std::vector<T>> parse_set(std::string_view text, const Parse& parse) {
  const std::optional<std::vector<T>> items = parse_list<T>(text, parse);
  if (!items) return {};
  const std::set<T> distinct(items->begin(), items->end());
  return std::vector(distinct.begin(), distinct.end());
}

inline std::optional<std::vector<int>> parse_token_set(std::string_view text) {
  return parse_set<int>(text, [](std::string_view item) { return parse_tokens(item, 0); });
}

// Declares flags under one heading of a command's help. All complain in the same words: what they got, what they take.
class Flags {
 public:
  Flags(CLI::App& command, std::string heading) : command_(command), heading_(std::move(heading)) {}

  void custom(const std::string& names, const std::string& type, const std::string& help, const std::string& expected,
              const std::function<bool(const std::string&)>& store);
  // A flag that may be repeated.
  void list(const std::string& names, std::vector<std::string>& target, const std::string& type,
            const std::string& help);
  void toggle(const std::string& names, bool& target, const std::string& help);
  // Whether the command line has this flag, under any heading.
  bool given(const std::string& name) const;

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
  void number(const std::string& names, Target& target, T low, T high, const std::string& help) {
    const std::string expected =
        fmt::format("a {}number from {} to {}", std::is_integral_v<T> ? "whole " : "", low, high);
    parsed(names, target, std::is_integral_v<T> ? "N" : "X", help, expected,
           [=](std::string_view text) { return parse_number(text, low, high); });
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
  CLI::App& command_;
  std::string heading_;
};

}  // namespace tidepool::cli
