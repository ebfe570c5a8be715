#pragma once

#include "plan/expected_speed.h"

// What a decode step costs, by the bytes that it reads.
namespace tidepool {

// Of a paged plan: the tokens whose pages would cross the bus in the time that the step takes to read its weights.
int step_cost_in_tokens(const Model& model, const Plan& plan);

DraftPlan::Costs draft_costs(const Model& model, const Plan& plan);

}  // namespace tidepool
