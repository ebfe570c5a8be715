#pragma once

#include "plan/settings.h"

namespace tidepool {

// For a turn of so many tokens: on the curve, which is level beyond its ends, or else the fixed ratio.
float keep_ratio_at(const CompressionSettings& settings, int tokens);

// Keeps more of a session's text while much of what its questions attend to is being left out, and less otherwise.
class SessionRatio {
 public:
  float adapted(float ratio) const;
  // `coverage` is the share of a turn's relevance that was kept.
  void learn(float coverage);

 private:
  float factor_ = 1;
};

}  // namespace tidepool
