#pragma once

#include "device/devices.h"

namespace tidepool::cpu {

std::unique_ptr<Device> open_device(const DeviceOptions& options);
size_t matrix_bytes(const MatrixSource& source);
size_t workspace_bytes(const OpLimits& limits, int threads);

}  // namespace tidepool::cpu
