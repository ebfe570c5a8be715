#pragma once

#include "device/attention_ops.h"
#include "engine/settings.h"

namespace tidepool {

inline constexpr int kMinBudget = 256;

// What generated tokens attend to, in a window of `context` tokens with `pool` of them on the device.
Recall make_recall(const Settings& settings, int pool, int context);

}  // namespace tidepool
