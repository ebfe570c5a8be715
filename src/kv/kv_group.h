#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kv/kv_cache.h"

namespace tidepool {

// The caches of a model's devices and of its drafter, taken as one. They all see the same calls, so a chunk has one id
// in all of them.
class KvGroup {
 public:
  void add(KvCache& cache) { caches_.push_back(&cache); }

  // As in KvCache.
  const ChunkStore& store() const { return caches_.front()->store(); }
  std::span<const int32_t> chunks(int sequence) const { return caches_.front()->chunks(sequence); }
  bool any_pageable() const;
  size_t chunk_bytes() const;
  int chunks_needed(int sequence, int start, int end) const;
  void open(std::span<const Span> spans);
  void keep(int sequence, int length);
  void attach(int sequence, std::span<const int32_t> chunks);
  void retain(int chunk);
  void release(int chunk);
  void rescore(int sequence, int length);
  void set_scores(int sequence, std::span<const float> scores);
  std::vector<float> read_residency(int sequence) { return caches_.front()->read_residency(sequence); }

  // A chunk as one run of bytes, and back to a retained chunk. Both wait for the devices.
  size_t packed_bytes() const;
  std::vector<std::byte> pack(int chunk);
  int unpack(std::span<const std::byte> bytes);

 private:
  std::vector<KvCache*> caches_;
};

}  // namespace tidepool
