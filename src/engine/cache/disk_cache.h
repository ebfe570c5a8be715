#pragma once

#include <deque>
#include <span>
#include <unordered_set>
#include <vector>

#include "engine/cache/memory_cache.h"
#include "kv/disk/disk_tier.h"
#include "plan/plan.h"

namespace tidepool {

// Moves exact chunks and states between the memory cache and a folder. They are written when the engine has time, and
// at the latest when memory gives them up.
class DiskCache final : public LowerTier {
 public:
  DiskCache(Runner& runner, MemoryCache& memory, const DiskPlan& plan);

  // Brings into memory whatever lets a sequence resume further into `tokens` than `resumable`.
  void load(const Digest& root, std::span<const Token> tokens, int resumable);

  // Notes that this text is in use, and queues what the folder lacks of it.
  void remember(const PrefixTree::Match& text);
  // Hands the next queued entry to the writing thread. False if there is none, or the writer is behind.
  bool write_next();
  void flush();

  // These wait while the writer is behind.
  void save(PrefixNode& node) override;
  void save(PrefixNode& owner, SavedState& state) override;

  bool has_work() const { return !unwritten_.empty(); }
  size_t stored_bytes() const { return tier_.stored_bytes(); }

 private:
  struct Found {
    std::vector<DiskKey> chunks;  // one after the other, from the end of what is in memory
    std::optional<DiskKey> state;
  };

  Found search(const Digest& root, std::span<const Token> tokens, int in_memory, int resumable);
  std::vector<int32_t> read_chunks(std::span<const DiskKey> keys);
  void read_state(const DiskKey& key, PrefixNode& owner);
  void notice_losses(const PrefixTree::Match& text);
  void save_chunk(PrefixNode& node);
  void write_chunk(const PrefixNode& node, int end);

  Runner& runner_;
  MemoryCache& memory_;
  DiskTier tier_;
  std::deque<int> unwritten_;       // chunks, which may have left the cache since
  std::unordered_set<int> queued_;  // the same
};

}  // namespace tidepool
