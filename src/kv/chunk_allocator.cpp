#include "kv/chunk_allocator.h"

#include <algorithm>
#include <climits>

#include "base/assert.h"
#include "device/page_format.h"

namespace tidepool {

ChunkAllocator::ChunkAllocator(const Limits& limits)
    : holds_(limits.chunks), tables_(limits.sequences), slots_(limits.index_slots, limits.chunks) {
  for (int chunk = 0; chunk < limits.chunks; ++chunk) free_.insert(free_.end(), chunk);
}

// The leading ids among which lie the next `count` chunks to be created.
int ChunkAllocator::ids_spanned(int count) const {
  count = std::min(count, free_chunks());
  return count == 0 ? 0 : *std::next(free_.begin(), count - 1) + 1;
}

bool ChunkAllocator::prepare(int count, const Wakeup& wakeup) {
  bool ready = true;
  for (ChunkStorage* storage : storages_) ready &= storage->prepare(ids_spanned(count), wakeup);
  return ready;
}

int ChunkAllocator::reserve(int count) {
  const int wanted = ids_spanned(count);
  int reserved = wanted;
  for (ChunkStorage* storage : storages_) reserved = std::min(reserved, storage->reserve(wanted));
  return reserved == wanted ? 0 : static_cast<int>(std::distance(free_.lower_bound(reserved), free_.end()));
}

void ChunkAllocator::open(const Span& span) {
  load_index(span.sequence, INT_MAX);
  TIDEPOOL_ASSERT(has_index(span.sequence));
  Table& table = tables_[span.sequence];
  if (const int first = span.start / kChunkTokens; first < table.mapped) make_writable(span.sequence, first);
  for (; table.mapped * kChunkTokens < span.start + span.rows; ++table.mapped) {
    const Chunk chunk = find(table.chunks.emplace_back(create(Holder::sequence)));
    for (ChunkStorage* storage : storages_) storage->map(span.sequence, table.mapped, chunk);
  }
}

// After a roll back or an attach, the chunk may be sealed, or shared.
void ChunkAllocator::make_writable(int sequence, int index) {
  Table& table = tables_[sequence];
  const int chunk = table.chunks[index];
  table.sealed = std::min(table.sealed, index);
  if (!shared(chunk)) {
    for (ChunkStorage* storage : storages_) storage->reopen(find(chunk));
    return;
  }
  release(chunk, Holder::sequence);  // first, since the copy may need its slot
  const int copy = table.chunks[index] = create(Holder::sequence);
  for (ChunkStorage* storage : storages_) {
    storage->copy(find(chunk), find(copy));
    storage->map(sequence, index, find(copy));
  }
}

Room ChunkAllocator::room_needed(int sequence, int start, int end) const {
  const std::span<const int32_t> held = chunks(sequence);
  const int added = std::max(0, ceil_div(end, kChunkTokens) - static_cast<int>(held.size()));
  Room room{.chunks = added, .slots = added};
  if (const int first = start / kChunkTokens; first < std::ssize(held) && shared(held[first]))
    room += {.chunks = 1, .slots = holds_[held[first]].sequences > 1 ? 1 : 0};
  return room;
}

void ChunkAllocator::keep(int sequence, int length) {
  auto& [held, sealed, mapped] = tables_[sequence];
  for (; std::ssize(held) > ceil_div(length, kChunkTokens); held.pop_back()) release(held.back(), Holder::sequence);
  mapped = std::min(mapped, static_cast<int>(held.size()));
  for (sealed = std::min(sealed, static_cast<int>(held.size())); sealed < length / kChunkTokens; ++sealed) {
    for (ChunkStorage* storage : storages_) storage->seal(find(held[sealed]));
  }
}

void ChunkAllocator::attach(int sequence, std::span<const int32_t> chunks) {
  TIDEPOOL_ASSERT(tables_[sequence].chunks.empty());
  tables_[sequence] = {.chunks = {chunks.begin(), chunks.end()}, .sealed = static_cast<int>(chunks.size())};
  for (const int32_t chunk : chunks) hold(chunk, Holder::sequence);
  load_index(sequence, 0);
}

void ChunkAllocator::load_index(int sequence, int most_chunks) {
  for (Table& table = tables_[sequence]; !has_index(sequence); ++table.mapped) {
    const int chunk = table.chunks[table.mapped];
    if (!slots_.find(chunk)) {
      if (most_chunks-- == 0 || slots_.all_locked()) return;
      slots_.assign(chunk);
      for (ChunkStorage* storage : storages_) storage->load_index(find(chunk));
    }
    for (ChunkStorage* storage : storages_) storage->map(sequence, table.mapped, find(chunk));
  }
}

void ChunkAllocator::retain(int chunk) {
  hold(chunk, Holder::cache);
  for (ChunkStorage* storage : storages_) storage->seal(find(chunk));
}

// If there is a slot for every chunk, an index has no other place.
int ChunkAllocator::create(Holder holder) {
  TIDEPOOL_ASSERT(!free_.empty());
  const int chunk = free_.extract(free_.begin()).value();
  if (holder == Holder::sequence || slots_.size() == std::ssize(holds_)) slots_.assign(chunk);
  hold(chunk, holder);
  for (ChunkStorage* storage : storages_) storage->create(find(chunk), holder);
  return chunk;
}

void ChunkAllocator::hold(int chunk, Holder holder) {
  if (holder == Holder::cache) {
    ++holds_[chunk].cache;
  } else if (holds_[chunk].sequences++ == 0) {
    ++used_chunks_;
    slots_.lock(chunk);
  }
}

void ChunkAllocator::release(int chunk, Holder holder) {
  Holds& holds = holds_[chunk];
  int& count = holder == Holder::cache ? holds.cache : holds.sequences;
  TIDEPOOL_ASSERT(count > 0);
  if (--count == 0 && holder == Holder::sequence) {
    --used_chunks_;
    slots_.unlock(chunk);
  }
  if (holds.sequences + holds.cache > 0) return;
  for (ChunkStorage* storage : storages_) storage->destroy(find(chunk));
  slots_.vacate(chunk);
  free_.insert(chunk);
}

}  // namespace tidepool
