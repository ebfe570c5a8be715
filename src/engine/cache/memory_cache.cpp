#include "engine/cache/memory_cache.h"

#include <algorithm>
#include <utility>

namespace tidepool {

MemoryCache::MemoryCache(Runner& runner, Wakeup wakeup)
    : runner_(runner),
      wakeup_(std::move(wakeup)),
      chunk_loans_(runner.allocator(), runner.limits().kv.chunks()),
      slot_loans_(runner.limits().saved_states) {
  for (int slot = 0; slot < runner.limits().saved_states; ++slot) free_slots_.insert(slot);
  // The first slabs count as loading, so that the first request starts at once.
  runner.allocator().reserve(1);
  runner.reserve_slot(0);
}

PrefixTree::Match MemoryCache::insert(const Digest& root, std::span<const Token> tokens,
                                      std::span<const int32_t> chunks, Exactness exactness) {
  std::vector<int> added;
  PrefixTree::Freed freed;
  PrefixTree::Match match = tree_.insert(root, tokens, chunks, exactness, added, freed);
  release(freed);
  for (const int chunk : added) {
    runner_.allocator().retain(chunk);
    if (runner_.limits().moves_text) finder_.add(*tree_.node_of(chunk), root);
  }
  tree_.touch(match);
  return match;
}

// An evicted chunk that is yet to be written stays lent to the lower tier.
template <typename Test>
Vacancy MemoryCache::evict_until_free(int chunks, const Test& may_go) {
  ChunkAllocator& allocator = runner_.allocator();
  if (!allocator.prepare(chunks, wakeup_)) return Vacancy::coming;
  const int wanted = chunks + allocator.reserve(chunks);
  while (allocator.free_chunks() < wanted) {
    if (allocator.free_chunks() + chunk_loans_.coming_free() >= wanted) return Vacancy::coming;
    PrefixNode* leaf =
        tree_.worst_leaf([&](const PrefixNode& node) { return !allocator.in_use(node.chunk) && may_go(node.chunk); });
    if (leaf == nullptr) return Vacancy::lacking;
    evict(*leaf);
    ++evictions_;
  }
  return Vacancy::enough;
}

Vacancy MemoryCache::make_room_around_loads(int chunks) {
  return evict_until_free(chunks, [&](int chunk) { return !spared_.contains(chunk); });
}

// A loan outside the tree may be all that is in the way: of a chunk that is being loaded, or that a job must copy.
Vacancy MemoryCache::make_room(const Room& room) {
  if (room.slots > runner_.allocator().free_slots()) return Vacancy::lacking;
  Vacancy vacancy = make_room_around_loads(room.chunks);
  if (vacancy == Vacancy::lacking && !spared_.empty())
    vacancy = evict_until_free(room.chunks, [](int /*chunk*/) { return true; });
  const auto is_outside = [&](int chunk) { return tree_.node_of(chunk) == nullptr; };
  return vacancy == Vacancy::lacking && std::ranges::any_of(chunk_loans_.chunks(), is_outside) ? Vacancy::coming
                                                                                               : vacancy;
}

// A whole context fits in the planned chunks, so only a shortage of host memory can leave nothing to evict.
void MemoryCache::evict_any() {
  PrefixNode* leaf = tree_.worst_leaf();
  if (leaf == nullptr) throw OutOfChunks();
  evict(*leaf);
  ++evictions_;
}

void MemoryCache::clear() {
  while (PrefixNode* leaf = tree_.worst_leaf()) evict(*leaf);
}

bool MemoryCache::prepare_slots(int states) {
  for (int sequence = 0; sequence < runner_.limits().kv.sequences; ++sequence)
    states += runner_.length(sequence) > 0 ? 1 : 0;
  int spanned = 0;
  for (auto slot = free_slots_.begin(); slot != free_slots_.end() && states > 0; ++slot) {
    states -= slot_loans_[*slot] == 0 ? 1 : 0;
    spanned = *slot + 1;
  }
  return runner_.prepare_slots(spanned, wakeup_);
}

// A state that the lower tier is still reading stays, and the next in line goes.
std::optional<int> MemoryCache::take_slot(const PrefixTree::Newcomer& newcomer) {
  const auto free = std::ranges::find_if(free_slots_, [&](int slot) { return slot_loans_[slot] == 0; });
  if (free != free_slots_.end() && runner_.reserve_slot(*free)) return free_slots_.extract(free).value();
  for (const auto& [owner, state] : tree_.replaceable_states(newcomer)) {
    if (lower_tier_ != nullptr) lower_tier_->save(*owner, *state);
    const int slot = state->slot;
    if (slot_loans_[slot] > 0) continue;
    tree_.erase_state(*owner, slot);
    return slot;
  }
  return {};
}

std::shared_ptr<void> MemoryCache::lend_slot(int slot) {
  ++slot_loans_[slot];
  return {nullptr, [&loans = slot_loans_[slot]](void* /*nothing*/) { --loans; }};
}

void MemoryCache::evict(PrefixNode& leaf) {
  if (lower_tier_ != nullptr) lower_tier_->save(leaf);
  PrefixTree::Freed freed;
  tree_.erase(leaf, freed);
  release(freed);
}

void MemoryCache::release(const PrefixTree::Freed& freed) {
  for (const int chunk : freed.chunks) {
    finder_.remove(chunk);
    runner_.allocator().release(chunk);
  }
  free_slots_.insert(freed.slots.begin(), freed.slots.end());
}

}  // namespace tidepool
