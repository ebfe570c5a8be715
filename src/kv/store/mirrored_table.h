#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "device/device.h"

namespace tidepool {

// A table that the host edits and ops read.
template <typename T>
class MirroredTable {
 public:
  MirroredTable(Device& device, size_t size)
      : device_(device), host_(size), copy_(device.allocate(size * sizeof(T))), end_(size) {}

  const T& operator[](size_t index) const { return host_[index]; }
  const T* host() const { return host_.data(); }
  const T* on_device() const { return copy_.data<T>(); }

  void set(size_t index, const T& value) {
    host_[index] = value;
    begin_ = std::min(begin_, index);
    end_ = std::max(end_, index + 1);
  }

  // Ops enqueued after this see the edits.
  void publish() {
    if (begin_ < end_) device_.copy(copy_.data<T>() + begin_, &host_[begin_], (end_ - begin_) * sizeof(T));
    begin_ = host_.size();
    end_ = 0;
  }

 private:
  Device& device_;
  std::vector<T> host_;
  Buffer copy_;
  size_t begin_ = 0;  // the edited range
  size_t end_;
};

}  // namespace tidepool
