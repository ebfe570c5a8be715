#pragma once

#include <cstddef>

#include "base/arithmetic.h"
#include "device/device.h"

namespace tidepool {

// Cuts one allocation into arrays. Without a base it only adds up sizes, so that the code which plans memory is the
// code which takes it.
class Arena {
 public:
  explicit Arena(std::byte* base = nullptr) : base_(base) {}

  template <typename T>
  T* take(size_t count) {
    const size_t offset = bytes_;
    bytes_ += round_up(count * sizeof(T), kAlignment);
    return base_ != nullptr && count > 0 ? reinterpret_cast<T*>(base_ + offset) : nullptr;
  }

  size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t kAlignment = 256;

  std::byte* base_;
  size_t bytes_ = 0;
};

// An allocation, and the Arrays that their constructor (Arena&, args...) cuts from it.
template <typename Arrays>
class DeviceArrays {
 public:
  template <typename... Args>
  explicit DeviceArrays(Device& device, const Args&... args)
      : memory_(device.allocate(bytes(args...))), arena_(memory_.data()), arrays_(arena_, args...) {}

  template <typename... Args>
  static size_t bytes(const Args&... args) {
    Arena arena;
    const Arrays unplaced(arena, args...);
    return arena.bytes();
  }

  const Arrays& operator*() const { return arrays_; }
  const Arrays* operator->() const { return &arrays_; }

 private:
  Buffer memory_;
  Arena arena_;
  Arrays arrays_;
};

}  // namespace tidepool
