#pragma once

#include "device/devices.h"

// The way into the CUDA back end, free of CUDA's own headers.
namespace tidepool::cuda {

int device_count();
GpuMemory memory(int ordinal);
std::unique_ptr<Device> open_device(const DeviceOptions& options);
size_t matrix_bytes(const MatrixSource& source);
size_t workspace_bytes(const OpLimits& limits);

}  // namespace tidepool::cuda
