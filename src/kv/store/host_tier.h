#pragma once

#include <cstddef>
#include <future>
#include <vector>

#include "device/device.h"

namespace tidepool {

// A place in host memory for every chunk id, or for every slot of saved state. Pinning takes about a second per
// gigabyte, so memory comes in slabs, taken in the background ahead of need.
class HostTier {
 public:
  HostTier(Device& device, int chunks, size_t chunk_bytes);

  // Says that the chunk will be stored soon.
  void expect(int chunk);
  ChunkBacking backing(int chunk);

  bool any_pageable() const { return any_pageable_; }

 private:
  Device& device_;
  int chunks_;
  size_t chunk_bytes_;
  int chunks_per_slab_;
  std::vector<std::shared_future<Buffer>> slabs_;
  bool any_pageable_ = false;
};

}  // namespace tidepool
