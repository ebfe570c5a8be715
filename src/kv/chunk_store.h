#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <vector>

#include "kv/host_tier.h"
#include "kv/kv_config.h"
#include "kv/mirrored_table.h"

namespace tidepool {

// Owns the bytes of all chunks. A chunk is written on the device; if the cache pages, it moves to the host when full.
class ChunkStore {
 public:
  ChunkStore(Device& device, const KvConfig& config, size_t chunk_bytes);

  static int device_chunks(const KvConfig& config) { return config.paged() ? config.open_chunks() : config.chunks(); }

  // A new chunk on the device.
  int create();
  void release(int chunk);

  void move_to_host(int chunk);
  void move_to_device(int chunk);

  bool on_host(int chunk) const { return homes_[chunk].location != Location::device; }
  bool any_pageable() const { return host_ && host_->any_pageable(); }
  MirroredTable<ChunkHome>& homes() { return homes_; }

 private:
  ChunkHome take_device_home();
  void move(int chunk, ChunkHome to);
  void vacate(int chunk);

  Device& device_;
  size_t chunk_bytes_;
  Buffer device_memory_;
  std::optional<HostTier> host_;
  MirroredTable<ChunkHome> homes_;
  // The lowest are taken first, which keeps the host tier small and a sequence's chunks evenly spaced.
  std::set<int> free_chunks_;
  std::set<std::byte*> free_device_homes_;
};

}  // namespace tidepool
