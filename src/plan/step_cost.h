#pragma once

#include <cstddef>

#include "model/model.h"
#include "plan/plan.h"

// What a decode step of one row costs, by the bytes that it reads.
namespace tidepool {

size_t weight_bytes_per_step(const Model& model);

// Of a paged plan: the tokens whose pages would cross the bus in the time that the step takes to read its weights.
int step_cost_in_tokens(const Model& model, const Plan& plan);

}  // namespace tidepool
