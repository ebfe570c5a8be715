#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/recall_plan.h"
#include "engine/scorer/scorer_plan.h"
#include "engine/settings.h"
#include "model/stage.h"

namespace tidepool {

// The memory that a plan may use.
struct Resources {
  DeviceOptions device;
  size_t device_bytes = 0;  // on the CPU, all of the host memory that is available
  size_t host_kv_bytes = 0;
  size_t context_bytes = 0;  // what the GPU's driver takes beside device_bytes

  // The same two if the user's caps were lifted.
  size_t uncapped_device_bytes = SIZE_MAX;
  size_t uncapped_host_bytes = SIZE_MAX;
};

// Looks at this machine. Under a gpu_memory cap, a plan can be made for a GPU that is not there.
Resources find_resources(const Settings& settings);

struct Plan {
  Settings settings;
  DeviceOptions device;
  StepLimits limits;
  MemoryUse memory;  // with the scorer's
  std::optional<ScorerPlan> scorer;
  int draft_width = 0;  // the most tokens drafted in a step

  bool compresses() const { return scorer && scorer->part_tokens > 0; }
  int live_tokens() const { return limits.kv.live_tokens; }
  int pool_tokens() const { return limits.kv.paged() ? limits.kv.pool_tokens : live_tokens(); }
  Recall recall_with_budget(int budget) const;
  // Under --draft head, that of the drafts.
  Recall drafting_recall() const;
};

// Chooses the window, the pool, the step size and the live tokens. If nothing fits, the Error names the flag that would
// help.
Plan make_plan(const Model& model, const Settings& settings, const Resources& resources);

}  // namespace tidepool
