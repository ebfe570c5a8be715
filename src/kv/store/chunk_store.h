#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "kv/kv_config.h"
#include "kv/store/host_tier.h"
#include "kv/store/mirrored_table.h"

namespace tidepool {

// A chunk lives while anything holds it: any number of sequences, and the prefix cache.
enum class Holder : uint8_t { sequence, cache };

// Owns the bytes of all chunks. A chunk is written on the device; if the cache pages, it moves to the host when full.
class ChunkStore {
 public:
  ChunkStore(Device& device, const KvConfig& config, size_t chunk_bytes);

  static int device_chunks(const KvConfig& config) { return config.paged() ? config.open_chunks() : config.chunks(); }

  // A new chunk on the device, which one sequence holds.
  int create();
  // A new chunk for the prefix cache, at the place where it will stay.
  int create_cached();

  void hold(int chunk, Holder holder);
  // Returns whether that was the last hold.
  bool release(int chunk, Holder holder);

  void move_to_host(int chunk);
  void move_to_device(int chunk);

  bool shared(int chunk) const { return holds_[chunk].sequences + holds_[chunk].cache > 1; }
  bool in_use(int chunk) const { return holds_[chunk].sequences > 0; }
  int used_chunks() const { return used_chunks_; }  // by sequences
  int free_chunks() const { return static_cast<int>(free_chunks_.size()); }
  size_t chunk_bytes() const { return chunk_bytes_; }

  bool on_host(int chunk) const { return backings_[chunk].location != Location::device; }
  bool any_pageable() const { return host_ && host_->any_pageable(); }
  MirroredTable<ChunkBacking>& backings() { return backings_; }

 private:
  struct Holds {
    int sequences = 0;
    int cache = 0;
  };

  ChunkBacking take_device_backing();
  void move(int chunk, ChunkBacking to);
  void vacate(int chunk);

  Device& device_;
  size_t chunk_bytes_;
  Buffer device_memory_;
  std::optional<HostTier> host_;
  MirroredTable<ChunkBacking> backings_;
  std::vector<Holds> holds_;
  int used_chunks_ = 0;
  // The lowest are taken first, which keeps the host tier small and a sequence's chunks evenly spaced.
  std::set<int> free_chunks_;
  std::set<std::byte*> free_device_backings_;
};

}  // namespace tidepool
