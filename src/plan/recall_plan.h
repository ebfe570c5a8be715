#pragma once

#include <optional>

#include "model/model.h"
#include "plan/settings.h"

namespace tidepool {

// Both read the context length and the pool from `kv`. The first sets what generated tokens attend to, and what ranks
// pages for them.
void plan_recall(const Model& model, const Settings& settings, KvConfig& kv);
// What the target attends to when it drafts for itself.
Recall plan_self_drafting(const Settings& settings, const KvConfig& kv);

// What prompts attend to. `pool` is unset if every token stays on the device.
PrefillConfig plan_prefill(const Settings& settings, std::optional<int> pool);

}  // namespace tidepool
