#pragma once

#include <optional>

#include "plan/plan.h"

// What a finished plan takes from the machine's rates. A measurement is noisy, so it comes last and decides speed
// alone: the context length, the dense length, the budget and the names of cached chunks are settled before it.
namespace tidepool {

// Of the devices that the plan uses, or the defaults if its GPU is not there. Empty for a model so small that caches
// hold much of it, since rates of memory then say nothing.
std::optional<Rates> find_rates(const Model& model, const Plan& plan);

// Puts the rates in the plan. If it streams layers, the CPU gets the number of their feed-forward blocks that makes
// decoding quickest, as far as host memory is left over.
Plan tune(Plan plan, const Model& model, const Settings& settings, const Resources& resources, const Rates& rates);

}  // namespace tidepool
