#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "kv/chunk_loans.h"
#include "kv/prefix/prefix_tree.h"
#include "kv/prefix/text_finder.h"
#include "model/runner.h"

namespace tidepool {

// Host memory for chunks cannot be had, and there is nothing left to evict. Nothing has been changed.
struct OutOfChunks : std::bad_alloc {};

// Where the memory cache leaves what it is about to give up.
class LowerTier {
 public:
  // The node's chunk and all its states.
  virtual void save(PrefixNode& node) = 0;
  virtual void save(PrefixNode& owner, SavedState& state) = 0;

 protected:
  ~LowerTier() = default;
};

// Keeps a runner's chunks and states after their requests have gone, in the room that running ones leave.
class MemoryCache {
 public:
  // It never waits for other threads, which signal `wakeup` when room that was coming may be there.
  MemoryCache(Runner& runner, Wakeup wakeup);

  void set_lower_tier(LowerTier* tier) { lower_tier_ = tier; }

  PrefixTree& tree() { return tree_; }
  const TextFinder& finder() const { return finder_; }
  ChunkLoans& chunk_loans() { return chunk_loans_; }

  // Enters a text that lies in these chunks, and holds those that are new to it.
  PrefixTree::Match insert(const Digest& root, std::span<const Token> tokens, std::span<const int32_t> chunks,
                           Exactness exactness);

  // Evicts until so many chunks are free and have their memory, if it can. It spares what sequences use. The first
  // evicts what is being loaded as a last resort, and the second never. No eviction frees an index slot.
  Vacancy make_room(const Room& room);
  Vacancy make_room_around_loads(int chunks);
  // Marks the chunk at which a text that is being loaded ends.
  void spare(int chunk) { spared_.insert(chunk); }
  void stop_sparing(int chunk) { spared_.erase(spared_.find(chunk)); }
  // Evicts the chunk that is least worth keeping, even if a sequence uses it. Throws OutOfChunks if there is none.
  void evict_any();
  void clear();

  // Whether take_slot() would find pinned memory for so many states, and then for one of each sequence under way.
  bool prepare_slots(int states);
  // A slot for a state, perhaps at the cost of another. It must be entered in a node, or given back.
  std::optional<int> take_slot(const PrefixTree::Newcomer& newcomer);
  void give_back(int slot) { free_slots_.insert(slot); }
  // The slot is not given out again until all copies of this are gone. Any thread may drop them.
  std::shared_ptr<void> lend_slot(int slot);

  int saved_states() const { return runner_.limits().saved_states - static_cast<int>(free_slots_.size()); }
  uint64_t evictions() const { return evictions_; }

 private:
  template <typename Test>
  Vacancy evict_until_free(int chunks, const Test& may_go);
  void evict(PrefixNode& leaf);
  void release(const PrefixTree::Freed& freed);

  Runner& runner_;
  Wakeup wakeup_;
  LowerTier* lower_tier_ = nullptr;
  PrefixTree tree_;
  TextFinder finder_;
  ChunkLoans chunk_loans_;
  std::set<int> free_slots_;  // the lowest are taken first, since their memory is pinned on first use
  std::vector<std::atomic<int>> slot_loans_;
  std::multiset<int> spared_;
  uint64_t evictions_ = 0;
};

}  // namespace tidepool
