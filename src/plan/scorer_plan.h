#pragma once

#include <string>
#include <vector>

#include "model/step.h"
#include "plan/settings.h"

namespace tidepool {

// The small model that ranks text for the drafter policy and for compression.
struct ScorerPlan {
  static constexpr int kSegmentTokens = 1024;  // of the target. The drafter policy reads each segment afresh.
  static constexpr int kPooledTokens = 4;      // of its own, whose keys that policy keeps as their mean
  static constexpr int kSegmentRoom = 4 * kSegmentTokens;  // its tokenizer may cut text finer than the target's
  static constexpr int kQuestionRoom = 160;

  std::string model;  // a path or a hub name
  StepLimits limits;
  int depth = 0;  // later layers are not loaded
  MemoryUse memory;
  bool parks_target = false;  // it is loaded only while it works, in place of the target's weights

  // For the drafter policy, which has the first sequences.
  int policy_sequences = 0;
  std::vector<int> layers;  // whose queries and keys it compares
  size_t kept_segments = 0;

  // For compression, which has the last.
  int part_tokens = 0;  // read at a time, before the question
  LayerRange weighed_layers{};
};

// Throws if there is no scorer. `target` is the path of the model that it serves, and `running_tokens` what its
// requests hold.
ScorerPlan plan_scorer(const std::filesystem::path& target, const Settings& settings, const DeviceOptions& device,
                       int policy_sequences, int running_tokens);

// For compression alone, where the target runs elsewhere or not at all.
ScorerPlan plan_lone_scorer(const std::filesystem::path& target, Settings settings, const DeviceOptions& device);

}  // namespace tidepool
