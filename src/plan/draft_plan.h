#pragma once

#include "plan/plan.h"

namespace tidepool {

// The model with the drafter that the settings name, if that is a model.
Model read_model_and_drafter(const Checkpoint& checkpoint, const Settings& settings, const Progress& progress = {});

// All but the recall of the target's own drafts, which depends on the pool.
DraftPlan plan_drafting(const Model& model, const DraftSettings& settings);

}  // namespace tidepool
