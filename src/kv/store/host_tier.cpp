#include "kv/store/host_tier.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace tidepool {
namespace {

constexpr size_t kSlabBytes = size_t{128} << 20;

}  // namespace

HostTier::HostTier(Device& device, int chunks, size_t chunk_bytes)
    : device_(device),
      chunks_(chunks),
      chunk_bytes_(chunk_bytes),
      chunks_per_slab_(static_cast<int>(std::max<size_t>(1, kSlabBytes / chunk_bytes))) {
  expect(0);
}

void HostTier::expect(int chunk) {
  const int last_wanted = std::min(chunk + chunks_per_slab_, chunks_ - 1) / chunks_per_slab_;
  for (auto slab = static_cast<int>(slabs_.size()); slab <= last_wanted; ++slab) {
    const size_t bytes = chunk_bytes_ * std::min(chunks_per_slab_, chunks_ - slab * chunks_per_slab_);
    slabs_.emplace_back(
        std::async(std::launch::async, [&device = device_, bytes] { return device.allocate_host(bytes); }));
  }
}

ChunkBacking HostTier::backing(int chunk) {
  expect(chunk);
  const Buffer& slab = slabs_[chunk / chunks_per_slab_].get();
  if (slab.location() == Location::pageable && !std::exchange(any_pageable_, true)) {
    log_warning("host memory cannot be pinned; pages will be staged from pageable memory, which is slower");
  }
  return {slab.data() + chunk % chunks_per_slab_ * chunk_bytes_, slab.location()};
}

}  // namespace tidepool
