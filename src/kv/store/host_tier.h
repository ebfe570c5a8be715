#pragma once

#include <cstddef>
#include <deque>
#include <future>
#include <mutex>
#include <optional>
#include <vector>

#include "base/wakeup.h"
#include "base/workers.h"
#include "device/device.h"

namespace tidepool {

// A place in host memory for every chunk id, or for every slot of saved state. Pinning takes about a second per
// gigabyte, so memory comes in slabs, taken in the background ahead of need. A slab that cannot be had is asked
// for again when it is next needed.
class HostTier {
 public:
  static constexpr size_t kSlabBytes = size_t{128} << 20;

  HostTier(Device& device, int chunks, size_t chunk_bytes, size_t slab_bytes = kSlabBytes);

  // Says that the chunk will be stored soon.
  void expect(int chunk);
  // Tries to get the memory of so many leading chunks. Returns how many have theirs, which may be more or fewer.
  int reserve(int chunks);
  // Whether reserve() would return at once. If not, that memory is now on its way, and each slab signals its arrival.
  bool prepare(int chunks, const Wakeup& wakeup);
  // Throws std::bad_alloc if its memory cannot be had.
  ChunkBacking backing(int chunk);

  bool any_pageable() const { return any_pageable_; }

 private:
  static constexpr int kSlabsAhead = 4;

  Buffer allocate(size_t slab) const;
  void signal_arrival();

  Device& device_;
  int chunks_;
  size_t chunk_bytes_;
  int chunks_per_slab_;
  std::vector<Buffer> slabs_;
  bool any_pageable_ = false;
  std::deque<std::future<Buffer>> coming_;  // the slabs after those

  std::mutex mutex_;  // guards the next
  std::optional<Wakeup> wakeup_;
  Workers workers_{kSlabsAhead};  // last, since its tasks use the others
};

}  // namespace tidepool
