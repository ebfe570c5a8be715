#pragma once

#include <cstddef>
#include <iterator>
#include <vector>

#include "device/device.h"

// Blocking copies, for loading and for results; not for use within a step.
namespace tidepool {

template <typename Values>
Buffer upload(Device& device, const Values& values) {
  Buffer buffer = device.allocate(std::size(values) * sizeof(*std::data(values)));
  device.copy(buffer.data(), std::data(values), buffer.bytes());
  return buffer;
}

template <typename T>
std::vector<T> download(Device& device, const T* from, size_t count) {
  std::vector<T> values(count);
  device.copy(values.data(), from, count * sizeof(T));
  device.synchronize();
  return values;
}

}  // namespace tidepool
