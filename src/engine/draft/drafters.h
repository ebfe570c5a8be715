#pragma once

#include <memory>

#include "engine/draft/draft.h"
#include "model/runner.h"
#include "plan/plan.h"

namespace tidepool {

// The one that the plan asks for, or null. Both arguments must outlive it.
std::unique_ptr<Drafter> make_drafter(Runner& runner, const Plan& plan);

}  // namespace tidepool
