#pragma once

#include <climits>
#include <cstddef>
#include <optional>
#include <set>
#include <vector>

#include "kv/kv_config.h"
#include "kv/store/host_tier.h"

namespace tidepool {

// The backing store of one cache's keys and values. A chunk is written on the device. If the cache pages, it then moves
// to the host, and the device has room only for the chunks being written.
class ChunkStore {
 public:
  // On the host, a chunk's keys and values are followed by room for `index_bytes`.
  ChunkStore(Device& device, const KvConfig& config, size_t chunk_bytes, size_t index_bytes);

  static int device_chunks(const KvConfig& config) { return config.paged() ? config.open_chunks() : config.chunks(); }

  // Tries to get host memory for so many leading chunks. Returns how many have their place.
  int reserve(int chunks) { return host_ ? host_->reserve(chunks) : INT_MAX; }
  bool prepare(int chunks, const Wakeup& wakeup) { return !host_ || host_->prepare(chunks, wakeup); }

  // Both give a new chunk its place, with undefined contents. The second is where it would lie once it is full.
  void place_on_device(int chunk);
  void place_at_rest(int chunk);
  void vacate(int chunk);

  void move_to_host(int chunk) { move(chunk, host_.value().backing(chunk)); }
  void move_to_device(int chunk) { move(chunk, take_device_backing()); }

  size_t chunk_bytes() const { return chunk_bytes_; }
  bool on_host(int chunk) const { return backings_[chunk].location != Location::device; }
  bool any_pageable() const { return host_ && host_->any_pageable(); }
  const ChunkBacking& backing(int chunk) const { return backings_[chunk]; }
  // Of a chunk that is on the host.
  std::byte* index_of(int chunk) const { return backings_[chunk].data + chunk_bytes_; }

 private:
  ChunkBacking take_device_backing();
  void move(int chunk, ChunkBacking to);

  Device& device_;
  size_t chunk_bytes_;
  Buffer device_memory_;
  std::optional<HostTier> host_;
  std::vector<ChunkBacking> backings_;
  std::set<std::byte*> free_device_backings_;  // the lowest is taken first, so a sequence's are evenly spaced
};

}  // namespace tidepool
