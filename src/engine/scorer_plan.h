#pragma once

#include <string>
#include <vector>

#include "engine/settings.h"
#include "model/stage.h"

namespace tidepool {

// The drafter policy's small model.
struct ScorerPlan {
  static constexpr int kSegmentTokens = 1024;  // of the target. The scorer reads each segment afresh.
  static constexpr int kPooledTokens = 4;      // of its own, whose keys it keeps as their mean

  std::string model;  // as Checkpoint::open takes it
  StepLimits limits;
  std::vector<int> layers;  // whose queries and keys it compares
  size_t kept_segments = 0;
  MemoryUse memory;
};

// Throws if there is no scorer. `target` is the path of the model whose chunks are scored.
ScorerPlan plan_scorer(const std::filesystem::path& target, const Settings& settings, const DeviceOptions& device,
                       int sequences, int live_tokens);

}  // namespace tidepool
