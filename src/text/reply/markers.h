#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tidepool {

// Whether more of a text may come.
enum class Extent : uint8_t { partial, whole };

// The first place in a growing text where one of some markers stands, or may come to stand.
struct MarkerPlace {
  size_t at;                // the text's size if there is none
  std::string_view marker;  // empty unless it is there in full

  bool found() const { return !marker.empty(); }
};

// The result does not depend on how the text arrived. Once it is whole, the beginning of a marker no longer counts.
template <typename Markers>
MarkerPlace find_marker(std::string_view text, const Markers& markers, Extent extent) {
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    std::string_view shortest;
    bool begun = false;
    for (const std::string_view marker : markers) {
      if (rest.starts_with(marker) && (shortest.empty() || marker.size() < shortest.size())) shortest = marker;
      begun |= marker.starts_with(rest);
    }
    if (!shortest.empty() || (begun && extent == Extent::partial)) return {at, shortest};
  }
  return {text.size(), {}};
}

inline constexpr std::string_view kBlanks = " \t\r\n";

inline std::string_view after_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kBlanks), text.size()));
}

inline std::string_view without_blanks(std::string_view text) {
  return after_blanks(text.substr(0, text.find_last_not_of(kBlanks) + 1));
}

}  // namespace tidepool
