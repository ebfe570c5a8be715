#include "kv/kv_group.h"

#include <algorithm>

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

std::vector<std::byte> KvGroup::pack(int chunk) {
  std::vector<std::byte> bytes(packed_bytes());
  std::byte* next = bytes.data();
  for (KvCache* cache : caches_) {
    cache->device().synchronize();  // a copy between two places on the host does not wait its turn
    for (const std::span<std::byte> part : cache->parts(allocator_.find(chunk))) {
      cache->device().copy(next, part.data(), part.size());
      next += part.size();
    }
    cache->device().synchronize();
  }
  return bytes;
}

int KvGroup::unpack(std::span<const std::byte> bytes) {
  const int chunk = allocator_.create_retained();
  for (KvCache* cache : caches_) {
    cache->device().synchronize();
    for (const std::span<std::byte> part : cache->parts(allocator_.find(chunk))) {
      cache->device().copy(part.data(), bytes.data(), part.size());
      bytes = bytes.subspan(part.size());
    }
  }
  return chunk;
}

}  // namespace tidepool
