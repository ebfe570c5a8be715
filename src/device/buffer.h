#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

namespace tidepool {

// Kernels can read device and pinned memory. Pageable memory they reach only through copies that the host starts.
enum class Location : uint8_t { device, pinned, pageable };

// Owned memory from a Device, aligned to 256 bytes. It must not outlive that device.
class Buffer {
 public:
  Buffer() = default;
  Buffer(void* data, size_t bytes, Location location, std::function<void(void*)> release)
      : data_(data, std::move(release)), bytes_(bytes), location_(location) {}

  template <typename T = std::byte>
  T* data() const {
    return static_cast<T*>(data_.get());
  }
  size_t bytes() const { return bytes_; }
  Location location() const { return location_; }

 private:
  std::unique_ptr<void, std::function<void(void*)>> data_;
  size_t bytes_ = 0;
  Location location_ = Location::device;
};

}  // namespace tidepool
