#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "service/ranges.h"

// Parsers of the values of flags. Each returns nothing for text that it does not take.
namespace tidepool::service {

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

inline std::optional<float> parse_keep_ratio(std::string_view text) {
  return parse_number(text, kKeepRatioRange.low, kKeepRatioRange.high);
}

}  // namespace tidepool::service
