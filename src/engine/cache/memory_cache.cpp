#include "engine/cache/memory_cache.h"

namespace tidepool {

MemoryCache::MemoryCache(Runner& runner) : runner_(runner) {
  for (int slot = 0; slot < runner.limits().saved_states; ++slot) free_slots_.insert(slot);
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

bool MemoryCache::make_room(int chunks, const PrefixNode* spared) {
  const ChunkAllocator& allocator = runner_.allocator();
  while (allocator.free_chunks() < chunks) {
    PrefixNode* leaf =
        tree_.worst_leaf([&](const PrefixNode& node) { return &node != spared && !allocator.in_use(node.chunk); });
    if (leaf == nullptr) return false;
    evict(*leaf);
    ++evictions_;
  }
  return true;
}

void MemoryCache::evict_any() {
  if (PrefixNode* leaf = tree_.worst_leaf()) {
    evict(*leaf);
    ++evictions_;
  }
}

void MemoryCache::clear() {
  while (PrefixNode* leaf = tree_.worst_leaf()) evict(*leaf);
}

std::optional<int> MemoryCache::take_slot() {
  if (!free_slots_.empty()) return free_slots_.extract(free_slots_.begin()).value();
  const std::optional<PrefixTree::OwnedState> worst = tree_.worst_state();
  if (!worst) return {};
  if (lower_tier_ != nullptr) lower_tier_->save(*worst->owner, *worst->state);
  const int slot = worst->state->slot;
  std::erase_if(worst->owner->states, [slot](const SavedState& state) { return state.slot == slot; });
  return slot;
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
