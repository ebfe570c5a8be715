#pragma once

#include <atomic>
#include <cstddef>

#include "device/buffer.h"

namespace tidepool::cuda {

// Host memory that kernels can read, up to a limit, and pageable memory after that. Any thread may use it.
class HostMemory {
 public:
  HostMemory(int ordinal, size_t max_pinned_bytes);

  Buffer allocate(size_t bytes);

 private:
  Buffer try_pinned(size_t bytes);

  int ordinal_;
  size_t max_pinned_bytes_;
  bool can_register_;  // kernels can use the host's own address of registered memory
  std::atomic<size_t> pinned_bytes_ = 0;
};

}  // namespace tidepool::cuda
