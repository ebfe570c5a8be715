#pragma once

#include "device/cuda/runtime/context.cuh"
#include "device/device.h"

namespace tidepool::cuda {

size_t matmul_workspace_bytes(const OpLimits& limits, Precision precision);

void matmul(const Context& context, const MatmulArgs& args);
void feed_forward(const Context& context, const MatmulArgs& gated, const MatmulArgs& down);

}  // namespace tidepool::cuda
