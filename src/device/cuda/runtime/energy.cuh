#pragma once

#include <optional>

#include "device/cuda/runtime/context.cuh"

namespace tidepool::cuda {

// As Device::read_joules().
std::optional<double> read_joules(const Context& context);

}  // namespace tidepool::cuda
