#pragma once

#include <cstddef>
#include <cstdint>

#include "model/step.h"
#include "plan/placement.h"
#include "plan/recall_plan.h"
#include "plan/scorer_plan.h"
#include "plan/settings.h"

namespace tidepool {

struct Plan {
  Settings settings;
  DeviceOptions device;  // of the first part, and of the scorer
  std::vector<ModelPart> parts;
  StepLimits limits;
  MemoryUse memory;  // of all parts, with the scorer's
  std::optional<ScorerPlan> scorer;
  int draft_width = 0;  // the most tokens drafted in a step
  int steps_ahead = 0;  // the most in a row that a lone reply launches before it has read the one before

  bool compresses() const { return scorer && scorer->part_tokens > 0; }
  int live_tokens() const { return limits.kv.live_tokens; }
  int pool_tokens() const { return limits.kv.paged() ? limits.kv.pool_tokens : live_tokens(); }
  Recall recall_with_budget(int budget) const;
  // Under --draft head, that of the drafts.
  Recall drafting_recall() const;
};

// Chooses the place of each layer, the window, the pool, the step size and the live tokens. If nothing fits, the Error
// names the flag that would help.
Plan make_plan(const Model& model, const Settings& settings, const Resources& resources);

}  // namespace tidepool
