#include "engine/compress/keep_ratio.h"

#include <algorithm>
#include <cmath>

namespace tidepool {
namespace {

// A question about one fact usually covers between these two, at ratios of 0.03 to 0.1.
constexpr float kLowCoverage = 0.3F;
constexpr float kHighCoverage = 0.7F;
// Losing an answer is worse than prefilling a little more, so the ratio rises faster than it falls.
constexpr float kRise = 1.5F;
constexpr float kFall = 0.9F;
constexpr float kLeastFactor = 0.5F;
constexpr float kMostFactor = 4;

}  // namespace

float keep_ratio_at(const CompressionSettings& settings, int tokens) {
  const auto& curve = settings.curve;
  if (curve.empty()) return settings.keep_ratio;
  const auto next = std::ranges::find_if(curve, [&](const auto& point) { return point.first > tokens; });
  if (next == curve.begin()) return next->second;
  const auto [from, ratio] = *std::prev(next);
  if (next == curve.end()) return ratio;
  return std::lerp(ratio, next->second, static_cast<float>(tokens - from) / static_cast<float>(next->first - from));
}

float SessionRatio::adapted(float ratio) const { return ratio < 1 ? std::min(1.0F, ratio * factor_) : 1; }

void SessionRatio::learn(float coverage) {
  const float change = coverage < kLowCoverage ? kRise : coverage > kHighCoverage ? kFall : 1;
  factor_ = std::clamp(factor_ * change, kLeastFactor, kMostFactor);
}

}  // namespace tidepool
