#pragma once

#include <string>
#include <vector>

#include "plan/planner.h"

namespace tidepool::service {

// For people, a line to a topic.
std::vector<std::string> describe_plan(const Model& model, const Plan& plan);

}  // namespace tidepool::service
