#pragma once

#include <optional>

#include "device/cuda/runtime/context.cuh"

namespace tidepool::cuda {

// The energy that the card has used so far, for all programs; nothing if the driver has no meter for it.
std::optional<double> read_joules(const Context& context);

}  // namespace tidepool::cuda
