#include "format/gguf_names.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>

#include "base/ascii.h"
#include "base/printable.h"

namespace tidepool {
namespace {

constexpr std::string_view kExtension = ".gguf";

struct SplitName {
  std::string stem;
  int number;  // from 1
  int count;
};

std::optional<SplitName> parse_split_name(const std::string& name) {
  constexpr std::string_view kPattern = "-#####-of-#####.gguf";
  const auto matches = [](char wanted, char c) { return wanted == '#' ? c >= '0' && c <= '9' : c == wanted; };
  if (name.size() < kPattern.size() || !std::equal(kPattern.rbegin(), kPattern.rend(), name.rbegin(), matches))
    return std::nullopt;
  const size_t at = name.size() - kPattern.size();
  return SplitName{name.substr(0, at), std::stoi(name.substr(at + 1, 5)), std::stoi(name.substr(at + 10, 5))};
}

// An underscore joins words, so that Q6_K does not name a Q6_K_L file.
bool has_words(std::string_view name, std::string_view words) {
  const auto delimited = [](std::string_view text) {
    std::string out = '-' + ascii_lower(text) + '-';
    std::replace_if(
        out.begin(), out.end(), [](char c) { return c == '.' || c == '/'; }, '-');
    return out;
  };
  return delimited(name).find(delimited(words)) != std::string::npos;
}

}  // namespace

bool names_drafter(std::string_view name) {
  const std::string file = ascii_lower(name.substr(name.rfind('/') + 1)) + '-';
  return std::ranges::any_of(std::array{"mtp-", "dflash-", "dspark-", "eagle3-"},
                             [&](const char* start) { return file.starts_with(start); });
}

std::vector<std::string> gguf_parts(const std::string& first) {
  std::vector<std::string> parts = {first};
  if (const auto split = parse_split_name(first); split && split->number == 1) {
    for (int number = 2; number <= split->count; ++number)
      parts.push_back(fmt::format("{}-{:05}-of-{:05}.gguf", split->stem, number, split->count));
  }
  return parts;
}

std::vector<std::string> gguf_models(const std::vector<std::string>& names, std::string_view asked) {
  std::vector<std::string> models;
  for (const std::string& name : names) {
    const std::string file = ascii_lower(name.substr(name.rfind('/') + 1));
    const auto split = parse_split_name(name);
    const bool companion =
        file.find("mmproj") != std::string::npos || file.starts_with("imatrix") || file.ends_with(".imatrix.gguf");
    if (file.ends_with(kExtension) && !companion && (!split || split->number == 1)) models.push_back(name);
  }
  if (!names_drafter(asked) && !std::ranges::all_of(models, names_drafter)) std::erase_if(models, names_drafter);
  std::sort(models.begin(), models.end());
  return models;
}

std::vector<std::string> gguf_models_named(const std::vector<std::string>& models, std::string_view quant) {
  std::vector<std::string> plain;
  std::vector<std::string> dynamic;  // UD-Q4_K_M is another recipe than Q4_K_M, and stands in only for want of it
  for (const std::string& name : models) {
    if (ascii_lower(name) == ascii_lower(quant)) return {name};
    if (has_words(name, quant)) (has_words(name, "ud") ? dynamic : plain).push_back(name);
  }
  return plain.empty() ? dynamic : plain;
}

std::string list_names(const std::vector<std::string>& names) {
  constexpr size_t kShown = 30;
  std::string list;
  for (size_t i = 0; i < std::min(names.size(), kShown); ++i) list += (i > 0 ? ", " : "") + printable(names[i]);
  return names.size() > kShown ? list + ", ..." : list;
}

}  // namespace tidepool
