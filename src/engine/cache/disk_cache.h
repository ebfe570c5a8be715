#pragma once

#include <deque>
#include <future>
#include <map>
#include <span>
#include <unordered_set>
#include <vector>

#include "base/wakeup.h"
#include "engine/cache/disk_load.h"
#include "engine/cache/memory_cache.h"
#include "kv/disk/disk_tier.h"
#include "plan/plan.h"

namespace tidepool {

// Moves exact chunks and states between the memory cache and a folder. The disk's threads borrow and copy
// them: a few at a time, and at the latest when memory gives them up. Only flush() and await_writes() wait for the
// disk.
class DiskCache final : public LowerTier {
 public:
  DiskCache(Runner& runner, MemoryCache& memory, const DiskPlan& plan, const Wakeup& wakeup);

  // A job's DiskLoad. Until it is ended, what it has loaded is the last to be evicted.
  void begin_load(uint64_t job, const Digest& root, std::span<const Token> tokens, int resumable);
  bool is_loading(uint64_t job) const;
  void end_load(uint64_t job) { loads_.erase(job); }

  // Notes that this text is in use, and queues what the folder lacks of it.
  void remember(const PrefixTree::Match& text);

  // Takes in what has been read, and asks for more reads and writes. It is `alone` if no step runs. False if there is
  // nothing to do until the wakeup is signalled.
  bool advance(bool alone);
  // Gives the writer all that is queued, however far behind it is.
  void start_writes();
  // Of what the writer has been given. Any thread may call this.
  void await_writes() { tier_.flush(); }
  // Does both, until nothing is left.
  void flush();

  void save(PrefixNode& node) override;
  void save(PrefixNode& owner, SavedState& state) override;

  size_t stored_bytes() const { return tier_.stored_bytes(); }

 private:
  // Entries that were thought to be in the folder, and which of them turn out not to be.
  struct Check {
    std::vector<int> chunks;  // of the node that has each
    std::vector<DiskKey> keys;
    std::future<std::vector<size_t>> missing;
  };

  bool notice_losses();
  void queue(const PrefixNode& node);
  bool is_unwritten(const PrefixNode& owner, const SavedState& state) const;
  SavedState* unwritten_state(PrefixNode& node) const;
  bool write_next();
  void save_chunk(PrefixNode& node);
  bool is_writer_behind() const;
  void write_state(const DiskKey& key, int slot);
  void write_chunk(const PrefixNode& node, int end);

  Runner& runner_;
  MemoryCache& memory_;
  DiskTier tier_;
  std::map<uint64_t, DiskLoad> loads_;  // by job number
  std::deque<Check> checks_;
  std::deque<int> unwritten_;       // chunks, which may have left the cache since
  std::unordered_set<int> queued_;  // the same
};

}  // namespace tidepool
