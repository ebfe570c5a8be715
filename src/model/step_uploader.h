#pragma once

#include <vector>

#include "model/step.h"

namespace tidepool {

// Carries each step to the device in one copy. Steps of one shape lie at the same addresses, so they can be replayed.
class StepUploader {
 public:
  StepUploader(Device& device, const StepLimits& limits) : device_(device), buffer_(device.allocate(bytes(limits))) {}

  static size_t bytes(const StepLimits& limits);

  // The result is good until the next call. A step that takes a sample is there already, and is not copied.
  Step upload(const StepInput& input);

 private:
  Device& device_;
  Buffer buffer_;
  std::vector<std::byte> packed_;
};

}  // namespace tidepool
