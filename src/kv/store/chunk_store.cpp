#include "kv/store/chunk_store.h"

#include "base/assert.h"

namespace tidepool {

ChunkStore::ChunkStore(Device& device, const KvConfig& config, size_t chunk_bytes, size_t index_bytes)
    : device_(device),
      chunk_bytes_(chunk_bytes),
      device_memory_(device.allocate(chunk_bytes * device_chunks(config))),
      backings_(config.chunks()) {
  if (config.paged()) host_.emplace(device, config.chunks(), chunk_bytes + index_bytes, config.slab_bytes);
  for (int i = 0; i < device_chunks(config); ++i) free_device_backings_.insert(device_memory_.data() + i * chunk_bytes);
}

void ChunkStore::place_on_device(int chunk) {
  backings_[chunk] = take_device_backing();
  if (host_) host_->expect(chunk);
}

void ChunkStore::place_at_rest(int chunk) { backings_[chunk] = host_ ? host_->backing(chunk) : take_device_backing(); }

void ChunkStore::vacate(int chunk) {
  if (!on_host(chunk)) free_device_backings_.insert(backings_[chunk].data);
}

ChunkBacking ChunkStore::take_device_backing() {
  TIDEPOOL_ASSERT(!free_device_backings_.empty());
  return {.data = free_device_backings_.extract(free_device_backings_.begin()).value(), .location = Location::device};
}

// The old backing is free at once: whatever writes there next is enqueued after this copy.
void ChunkStore::move(int chunk, ChunkBacking to) {
  device_.copy(to.data, backings_[chunk].data, chunk_bytes_);
  vacate(chunk);
  backings_[chunk] = to;
}

}  // namespace tidepool
