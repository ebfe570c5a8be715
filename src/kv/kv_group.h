#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kv/kv_cache.h"

namespace tidepool {

// The caches of a model's devices and of its drafter, over one allocator. A step is open(), the ops, and the
// allocator's keep().
class KvGroup {
 public:
  explicit KvGroup(const KvConfig& config);

  void add(KvCache& cache);

  ChunkAllocator& allocator() { return allocator_; }
  // Makes room on the devices for the rows of these spans.
  void open(std::span<const Span> spans);

  void rescore(const Ranker::Rescoring& request);
  // For each of a sequence's chunks, the share of its pages that is on the first device. This waits for it.
  std::vector<float> read_residency(int sequence);
  // Adds to `totals` what the sequence has left unread since the last call. This waits for the devices.
  void take_unread(int sequence, UnreadTotals& totals);

  bool any_pageable() const;
  // Of a chunk's keys and values, and of its index.
  size_t chunk_bytes() const;
  size_t index_bytes() const;
  size_t packed_bytes() const { return chunk_bytes() + index_bytes(); }
  // This waits for the devices, which may still use that memory.
  ChunkBytes bytes_of(int chunk);

 private:
  int context_;
  ChunkAllocator allocator_;
  std::vector<KvCache*> caches_;
};

}  // namespace tidepool
