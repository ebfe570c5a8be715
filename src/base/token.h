#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace tidepool {

using Token = int32_t;

// How many tokens the two begin with in common.
inline int shared_prefix(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<int>(std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin());
}

}  // namespace tidepool
