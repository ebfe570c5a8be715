#pragma once

#include <string>
#include <vector>

#include "plan/planner.h"

namespace tidepool::service {

// For people, a line to a topic. `settings` are those that the plan was made from.
std::vector<std::string> describe_plan(const Plan& plan);

}  // namespace tidepool::service
