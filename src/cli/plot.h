#pragma once

#include <string>

#include "eval/evaluation.h"

namespace tidepool::cli {

// An SVG of retrieval by length and depth, and of retrieval and top-1 agreement against the budget.
std::string plot_evaluation(const eval::Result& result);

}  // namespace tidepool::cli
