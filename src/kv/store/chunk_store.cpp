#include "kv/store/chunk_store.h"

#include "base/assert.h"

namespace tidepool {
namespace {

template <typename T>
T take_lowest(std::set<T>& free) {
  TIDEPOOL_ASSERT(!free.empty());
  return free.extract(free.begin()).value();
}

}  // namespace

ChunkStore::ChunkStore(Device& device, const KvConfig& config, size_t chunk_bytes)
    : device_(device),
      chunk_bytes_(chunk_bytes),
      device_memory_(device.allocate(chunk_bytes * device_chunks(config))),
      backings_(device, config.chunks()),
      holds_(config.chunks()) {
  if (config.paged()) host_.emplace(device, config.chunks(), chunk_bytes);
  for (int chunk = 0; chunk < config.chunks(); ++chunk) free_chunks_.insert(chunk);
  for (int i = 0; i < device_chunks(config); ++i) free_device_backings_.insert(device_memory_.data() + i * chunk_bytes);
}

int ChunkStore::create() {
  const int chunk = take_lowest(free_chunks_);
  backings_.set(chunk, take_device_backing());
  if (host_) host_->expect(chunk);
  hold(chunk, Holder::sequence);
  return chunk;
}

int ChunkStore::create_cached() {
  const int chunk = take_lowest(free_chunks_);
  backings_.set(chunk, host_ ? host_->backing(chunk) : take_device_backing());
  hold(chunk, Holder::cache);
  return chunk;
}

void ChunkStore::hold(int chunk, Holder holder) {
  if (holder == Holder::cache) {
    ++holds_[chunk].cache;
  } else if (holds_[chunk].sequences++ == 0) {
    ++used_chunks_;
  }
}

bool ChunkStore::release(int chunk, Holder holder) {
  Holds& holds = holds_[chunk];
  int& count = holder == Holder::cache ? holds.cache : holds.sequences;
  TIDEPOOL_ASSERT(count > 0);
  if (--count == 0 && holder == Holder::sequence) --used_chunks_;
  if (holds.sequences + holds.cache > 0) return false;
  vacate(chunk);
  free_chunks_.insert(chunk);
  return true;
}

void ChunkStore::move_to_host(int chunk) { move(chunk, host_.value().backing(chunk)); }

void ChunkStore::move_to_device(int chunk) { move(chunk, take_device_backing()); }

ChunkBacking ChunkStore::take_device_backing() { return {take_lowest(free_device_backings_), Location::device}; }

// The old backing is free at once: whatever writes there next is enqueued after this copy.
void ChunkStore::move(int chunk, ChunkBacking to) {
  device_.copy(to.data, backings_[chunk].data, chunk_bytes_);
  vacate(chunk);
  backings_.set(chunk, to);
}

void ChunkStore::vacate(int chunk) {
  if (!on_host(chunk)) free_device_backings_.insert(backings_[chunk].data);
}

}  // namespace tidepool
