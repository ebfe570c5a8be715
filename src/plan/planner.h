#pragma once

#include "plan/plan.h"

namespace tidepool {

// Chooses the place of each layer, the context length, the pool, the step size and the live tokens. If nothing fits,
// the Error names the flag that would help.
Plan make_plan(const Model& model, const Settings& settings, Resources resources);

}  // namespace tidepool
