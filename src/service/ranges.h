#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <limits>
#include <string>

#include "model/step.h"
#include "plan/settings.h"

// The values that a number may take, whether it comes in a query, a flag or a model card.
namespace tidepool::service {

template <typename T>
struct Range {
  T low;
  T high;

  constexpr bool contains(T value) const { return value >= low && value <= high; }

  // As "a number from 0 to 1".
  std::string describe() const {
    const bool open = high == std::numeric_limits<T>::max();
    return fmt::format("a {}number from {}{}", std::is_integral_v<T> ? "whole " : "", low,
                       open ? "" : fmt::format(" to {}", high));
  }
};

template <typename T>
Range(T, T) -> Range<T>;

inline constexpr int kMaxTokens = 1 << 24;

inline constexpr Range<int> kCountRange{0, INT32_MAX};
inline constexpr Range<int> kTokensRange{0, kMaxTokens};
inline constexpr Range<float> kShareRange{0, 1};
inline constexpr Range<float> kTemperatureRange{0, 100};
inline constexpr Range<float> kRepetitionPenaltyRange{0.01F, 100};
inline constexpr Range<float> kLogitShiftRange{-100, 100};  // of biases, and of the presence and frequency penalties
inline constexpr Range<int> kPenaltyWindowRange{0, kMaxEditsPerRow};
inline constexpr Range<float> kKeepRatioRange{CompressionSettings::kLeastKeepRatio, 1};
inline constexpr Range<int> kChoicesRange{1, 64};
inline constexpr Range<int> kTopLogprobsRange{0, 20};

}  // namespace tidepool::service
