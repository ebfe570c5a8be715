#include "kv/kv_group.h"

#include <algorithm>
#include <iterator>

#include "base/assert.h"

namespace tidepool {

KvGroup::KvGroup(const KvConfig& config)
    : context_(config.context),
      allocator_({.chunks = config.chunks(), .index_slots = config.index_slots(), .sequences = config.sequences}) {}

void KvGroup::add(KvCache& cache) {
  caches_.push_back(&cache);
  allocator_.add_storage(cache);
}

void KvGroup::open(std::span<const Span> spans) {
  for (const Span& span : spans) {
    TIDEPOOL_ASSERT(span.start + span.rows <= context_);
    allocator_.open(span);
  }
  for (KvCache* cache : caches_) cache->publish();
}

void KvGroup::rescore(const Ranker::Rescoring& request) {
  for (KvCache* cache : caches_) cache->rescore(request);
}

std::vector<float> KvGroup::read_residency(int sequence) {
  std::vector<Chunk> chunks;
  for (const int chunk : allocator_.chunks(sequence)) chunks.push_back(allocator_.find(chunk));
  return caches_.front()->read_residency(chunks);
}

void KvGroup::take_unread(int sequence, UnreadTotals& totals) {
  for (KvCache* cache : caches_) {
    const UnreadTotals own = cache->take_unread(sequence);
    totals = {.heads = totals.heads + own.heads, .units = totals.units + own.units};
  }
}

bool KvGroup::any_pageable() const {
  return std::ranges::any_of(caches_, [](const KvCache* cache) { return cache->store().any_pageable(); });
}

size_t KvGroup::chunk_bytes() const {
  size_t bytes = 0;
  for (const KvCache* cache : caches_) bytes += cache->store().chunk_bytes();
  return bytes;
}

size_t KvGroup::index_bytes() const {
  size_t bytes = 0;
  for (const KvCache* cache : caches_) bytes += cache->index_bytes();
  return bytes;
}

ChunkBytes KvGroup::bytes_of(int chunk) {
  ChunkBytes result;
  for (KvCache* cache : caches_) {
    cache->device().synchronize();
    std::ranges::copy(cache->parts(allocator_.find(chunk)), std::back_inserter(result.parts));
  }
  return result;
}

}  // namespace tidepool
