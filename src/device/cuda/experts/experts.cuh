#pragma once

#include <memory>

#include "device/cuda/runtime/context.cuh"
#include "device/cuda/runtime/host_memory.cuh"
#include "device/device.h"

namespace tidepool::cuda {

size_t expert_bytes(const ExpertSource& source);
size_t experts_workspace_bytes(const OpLimits& limits);
std::unique_ptr<Experts> load_experts(const Context& context, HostMemory& host_memory, const ExpertsSource& source,
                                      const ExpertSlots& slots);
void mix_experts(const Context& context, const ExpertsArgs& args);

}  // namespace tidepool::cuda
