#pragma once

#include "kv/kv_config.h"
#include "plan/settings.h"

namespace tidepool {

inline constexpr int kMinBudget = 256;

constexpr Ranker ranker_of(Policy policy) {
  return policy == Policy::qk ? Ranker::summaries : policy == Policy::drafter ? Ranker::caller : Ranker::index;
}

// What generated tokens attend to, in a window of `context` tokens, with a pool of `pool`.
Recall make_recall(const Settings& settings, int pool, int context);

// What prompts attend to. `pool` is unset if every token stays on the device.
PrefillConfig make_prefill(const Settings& settings, std::optional<int> pool);

}  // namespace tidepool
