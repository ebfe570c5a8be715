#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/schema/regex.h"

namespace tidepool::schema {

// The regular part of a pattern. The default matches the empty string.
struct RegexTree {
  enum class Kind : uint8_t { sequence, choice, repeat, character, start, end };

  Kind kind = Kind::sequence;
  std::vector<RegexTree> children;  // a repeat has one
  std::vector<CodeRange> codes;     // of a character: in order and apart
  size_t least = 0;                 // of a repeat, like the next
  size_t most = SIZE_MAX;
};

// Takes the source of a Regex. What is not regular, such as a lookahead, is replaced by something that matches
// more, and `exact` is cleared. So is the whole pattern if `steps` run out.
RegexTree parse_regex(std::string_view pattern, bool& exact, int64_t& steps);

}  // namespace tidepool::schema
