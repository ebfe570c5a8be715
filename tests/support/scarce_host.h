#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "base/error.h"
#include "support/forwarding_device.h"

namespace tidepool::testing {

// A device whose host memory runs out after so many allocations.
class ScarceHost final : public ForwardingDevice {
 public:
  ScarceHost(std::unique_ptr<Device> device, int allocations)
      : ForwardingDevice(std::move(device)), allocations_left(allocations) {}

  Buffer allocate_host(size_t bytes) override {
    if (allocations_left-- > 0) return ForwardingDevice::allocate_host(bytes);
    ++allocations_left;
    ++refusals;
    fail("cannot take {} bytes of host memory", bytes);
  }

  std::atomic<int> allocations_left;
  std::atomic<int> refusals = 0;
};

}  // namespace tidepool::testing
