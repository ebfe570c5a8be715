#pragma once

#include <vector>

#include "model/offload.h"
#include "plan/settings.h"

// The ways in which a model can leave weights in host memory.
namespace tidepool {

// From the quickest to the one that frees most: the embedding, then more and more experts, and then layers.
// With layers to keep in the settings, all of them stream just the others.
std::vector<Offload> offload_ladder(const Model& model, const Settings& settings);

// Zero in a dense model.
int most_experts(const Model& model);

}  // namespace tidepool
