#pragma once

#include "device/device.h"

namespace tidepool {

// In bytes a second. The defaults are those of an RTX 3090 on PCIe 4, beside two channels of DDR4.
struct Rates {
  double gpu = 800e9;         // reading its own memory
  double bus = 25e9;          // from pinned host memory to the GPU
  double cpu = 40e9;          // its threads reading host memory
  double cpu_and_bus = 45e9;  // the last two together, since they draw on the same memory
  bool measured = false;      // those of the devices that the plan uses
};

// Takes about a tenth of a second for each device. Either may be null, and its rates then keep their defaults.
Rates measure_rates(Device* gpu, Device* cpu);

}  // namespace tidepool
