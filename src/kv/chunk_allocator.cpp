#include "kv/chunk_allocator.h"

#include <algorithm>

#include "base/assert.h"
#include "device/page_format.h"

namespace tidepool {

ChunkAllocator::ChunkAllocator(int chunks, int sequences) : holds_(chunks), tables_(sequences) {
  for (int chunk = 0; chunk < chunks; ++chunk) free_.insert(free_.end(), chunk);
}

int ChunkAllocator::reserve(int count) {
  count = std::min(count, free_chunks());
  if (count == 0) return 0;
  const int wanted = *std::next(free_.begin(), count - 1) + 1;
  int reserved = wanted;
  for (ChunkStorage* storage : storages_) reserved = std::min(reserved, storage->reserve(wanted));
  return reserved == wanted ? 0 : static_cast<int>(std::distance(free_.lower_bound(reserved), free_.end()));
}

void ChunkAllocator::open(const Span& span) {
  const std::vector<int32_t>& held = tables_[span.sequence].chunks;
  if (const int first = span.start / kChunkTokens; first < std::ssize(held)) make_writable(span.sequence, first);
  while (std::ssize(held) * kChunkTokens < span.start + span.rows) append(span.sequence, create(Holder::sequence));
}

// After a roll back or an attach, the chunk may be sealed, or shared.
void ChunkAllocator::make_writable(int sequence, int index) {
  Table& table = tables_[sequence];
  const int chunk = table.chunks[index];
  table.sealed = std::min(table.sealed, index);
  if (!shared(chunk)) {
    for (ChunkStorage* storage : storages_) storage->reopen(chunk);
    return;
  }
  const int copy = table.chunks[index] = create(Holder::sequence);
  for (ChunkStorage* storage : storages_) {
    storage->copy(chunk, copy);
    storage->map(sequence, index, copy);
  }
  release(chunk, Holder::sequence);
}

int ChunkAllocator::chunks_needed(int sequence, int start, int end) const {
  const std::span<const int32_t> held = chunks(sequence);
  const int first = start / kChunkTokens;
  const int copies = first < std::ssize(held) && shared(held[first]) ? 1 : 0;
  return copies + std::max(0, ceil_div(end, kChunkTokens) - static_cast<int>(held.size()));
}

void ChunkAllocator::keep(int sequence, int length) {
  auto& [held, sealed] = tables_[sequence];
  for (; std::ssize(held) > ceil_div(length, kChunkTokens); held.pop_back()) release(held.back(), Holder::sequence);
  for (sealed = std::min(sealed, static_cast<int>(held.size())); sealed < length / kChunkTokens; ++sealed) {
    for (ChunkStorage* storage : storages_) storage->seal(held[sealed]);
  }
}

void ChunkAllocator::attach(int sequence, std::span<const int32_t> chunks) {
  TIDEPOOL_ASSERT(tables_[sequence].chunks.empty());
  for (const int32_t chunk : chunks) {
    hold(chunk, Holder::sequence);
    append(sequence, chunk);
  }
  tables_[sequence].sealed = static_cast<int>(chunks.size());
}

void ChunkAllocator::retain(int chunk) {
  hold(chunk, Holder::cache);
  for (ChunkStorage* storage : storages_) storage->seal(chunk);
}

int ChunkAllocator::create(Holder holder) {
  TIDEPOOL_ASSERT(!free_.empty());
  const int chunk = free_.extract(free_.begin()).value();
  hold(chunk, holder);
  for (ChunkStorage* storage : storages_) storage->create(chunk, holder);
  return chunk;
}

void ChunkAllocator::hold(int chunk, Holder holder) {
  if (holder == Holder::cache) {
    ++holds_[chunk].cache;
  } else if (holds_[chunk].sequences++ == 0) {
    ++used_chunks_;
  }
}

void ChunkAllocator::release(int chunk, Holder holder) {
  Holds& holds = holds_[chunk];
  int& count = holder == Holder::cache ? holds.cache : holds.sequences;
  TIDEPOOL_ASSERT(count > 0);
  if (--count == 0 && holder == Holder::sequence) --used_chunks_;
  if (holds.sequences + holds.cache > 0) return;
  for (ChunkStorage* storage : storages_) storage->destroy(chunk);
  free_.insert(chunk);
}

void ChunkAllocator::append(int sequence, int chunk) {
  std::vector<int32_t>& held = tables_[sequence].chunks;
  for (ChunkStorage* storage : storages_) storage->map(sequence, static_cast<int>(held.size()), chunk);
  held.push_back(chunk);
}

}  // namespace tidepool
