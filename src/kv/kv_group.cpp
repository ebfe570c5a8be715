#include "kv/kv_group.h"

#include <algorithm>

namespace tidepool {

bool KvGroup::any_pageable() const {
  return std::ranges::any_of(caches_, [](const KvCache* cache) { return cache->store().any_pageable(); });
}

size_t KvGroup::chunk_bytes() const {
  size_t bytes = 0;
  for (const KvCache* cache : caches_) bytes += cache->store().chunk_bytes();
  return bytes;
}

int KvGroup::chunks_needed(int sequence, int start, int end) const {
  return caches_.front()->chunks_needed(sequence, start, end);
}

void KvGroup::open(std::span<const Span> spans) {
  for (KvCache* cache : caches_) cache->open(spans);
}

void KvGroup::keep(int sequence, int length) {
  for (KvCache* cache : caches_) cache->keep(sequence, length);
}

void KvGroup::attach(int sequence, std::span<const int32_t> chunks) {
  for (KvCache* cache : caches_) cache->attach(sequence, chunks);
}

void KvGroup::retain(int chunk) {
  for (KvCache* cache : caches_) cache->retain(chunk);
}

void KvGroup::release(int chunk) {
  for (KvCache* cache : caches_) cache->release(chunk, Holder::cache);
}

void KvGroup::rescore(int sequence, int length) {
  for (KvCache* cache : caches_) cache->rescore(sequence, length);
}

void KvGroup::set_scores(int sequence, std::span<const float> scores) {
  for (KvCache* cache : caches_) cache->set_scores(sequence, scores);
}

size_t KvGroup::packed_bytes() const {
  size_t bytes = 0;
  for (KvCache* cache : caches_) {
    for (const std::span<std::byte> part : cache->parts(0)) bytes += part.size();
  }
  return bytes;
}

std::vector<std::byte> KvGroup::pack(int chunk) {
  std::vector<std::byte> bytes(packed_bytes());
  std::byte* next = bytes.data();
  for (KvCache* cache : caches_) {
    cache->device().synchronize();  // a copy between two places on the host does not wait its turn
    for (const std::span<std::byte> part : cache->parts(chunk)) {
      cache->device().copy(next, part.data(), part.size());
      next += part.size();
    }
    cache->device().synchronize();
  }
  return bytes;
}

int KvGroup::unpack(std::span<const std::byte> bytes) {
  int chunk = 0;
  for (KvCache* cache : caches_) {
    chunk = cache->create_retained();
    cache->device().synchronize();
    for (const std::span<std::byte> part : cache->parts(chunk)) {
      cache->device().copy(part.data(), bytes.data(), part.size());
      bytes = bytes.subspan(part.size());
    }
  }
  return chunk;
}

}  // namespace tidepool
