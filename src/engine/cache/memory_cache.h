#pragma once

#include <optional>
#include <set>
#include <span>

#include "kv/prefix/prefix_tree.h"
#include "kv/prefix/text_finder.h"
#include "model/runner.h"

namespace tidepool {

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
  explicit MemoryCache(Runner& runner);

  void set_lower_tier(LowerTier* tier) { lower_tier_ = tier; }

  PrefixTree& tree() { return tree_; }
  const TextFinder& finder() const { return finder_; }

  // Enters a text that lies in these chunks, and holds those that are new to it.
  PrefixTree::Match insert(const Digest& root, std::span<const Token> tokens, std::span<const int32_t> chunks,
                           Exactness exactness);

  // Evicts until so many chunks are free, if it can. It spares `spared`, and what sequences use.
  bool make_room(int chunks, const PrefixNode* spared = nullptr);
  // Evicts the chunk that is least worth keeping, even if a sequence uses it.
  void evict_any();
  void clear();

  // A slot for a state, perhaps at the cost of another. It must be entered in a node, or given back.
  std::optional<int> take_slot();
  void give_back(int slot) { free_slots_.insert(slot); }

  int saved_states() const { return runner_.limits().saved_states - static_cast<int>(free_slots_.size()); }
  uint64_t evictions() const { return evictions_; }

 private:
  void evict(PrefixNode& leaf);
  void release(const PrefixTree::Freed& freed);

  Runner& runner_;
  LowerTier* lower_tier_ = nullptr;
  PrefixTree tree_;
  TextFinder finder_;
  std::set<int> free_slots_;  // the lowest are taken first, since their memory is pinned on first use
  uint64_t evictions_ = 0;
};

}  // namespace tidepool
