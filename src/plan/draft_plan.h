#pragma once

#include "plan/settings.h"

namespace tidepool {

// The model with the drafter that the settings name, if that is a model.
Model read_model_and_drafter(const Checkpoint& checkpoint, const Settings& settings, const Progress& progress = {});

// The most tokens that one step drafts, for all requests together.
int draft_width(const Model& model, const DraftSettings& settings);

}  // namespace tidepool
