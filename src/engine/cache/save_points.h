#pragma once

#include <vector>

#include "engine/request.h"

namespace tidepool {

inline constexpr int kWorthSaving = 256;  // tokens; fewer are prefilled again as quickly as a step is taken

// Where a stateful model saves its state while it prefills a prompt from `start` on, ascending. Each point costs a step
// of its own, so where borders are many they thin out with the distance from the end, until they are `interval` apart.
// `branch` is where the prompt parts from cached text.
std::vector<int> choose_save_points(const Request& request, int start, int branch, int interval);

}  // namespace tidepool
