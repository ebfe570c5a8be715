#pragma once

#include "base/memory_use.h"
#include "device/device.h"

namespace tidepool {

// What some part of a model asks of its device: memory of its own, and ops for which the device sizes one workspace.
struct Footprint {
  MemoryUse memory;
  OpLimits ops;
};

}  // namespace tidepool
