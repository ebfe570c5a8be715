#include "kv/kv_group.h"

#include <algorithm>

#include "base/assert.h"

namespace tidepool {

size_t ChunkBytes::size() const {
  size_t bytes = 0;
  for (const Part& part : parts) bytes += part.bytes.size();
  return bytes;
}

std::vector<std::byte> ChunkBytes::pack() const {
  std::vector<std::byte> packed(size());
  std::byte* next = packed.data();
  for (const auto& [device, bytes] : parts) {
    device->copy_aside(next, bytes.data(), bytes.size());
    next += bytes.size();
  }
  return packed;
}

void ChunkBytes::unpack(std::span<const std::byte> packed) const {
  for (const auto& [device, bytes] : parts) {
    device->copy_aside(bytes.data(), packed.data(), bytes.size());
    packed = packed.subspan(bytes.size());
  }
}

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

ChunkBytes KvGroup::bytes_of(int chunk) {
  ChunkBytes result;
  for (KvCache* cache : caches_) {
    cache->device().synchronize();
    for (const std::span<std::byte> part : cache->parts(allocator_.find(chunk)))
      result.parts.push_back({.device = &cache->device(), .bytes = part});
  }
  return result;
}

}  // namespace tidepool
