#pragma once

#include <optional>

#include "engine/cache/disk_cache.h"
#include "engine/cache/index_loader.h"
#include "engine/cache/memory_cache.h"
#include "engine/job.h"
#include "engine/status.h"
#include "plan/plan.h"

namespace tidepool {

// Lets a job start where earlier ones, in this process or another, have been.
class PrefixCache {
 public:
  PrefixCache(Runner& runner, const Plan& plan, const Wakeup& wakeup);

  Digest root_for(const Request& request) const;

  // Starts a job's empty sequence from what is cached of its tokens, and chooses its save points. If the disk may have
  // more of them than memory, it only marks the job as loading. So it does while their index comes back to the device.
  void attach(Job& job);
  // Starts a loading job if its load is done. Moves another ahead, if memory has more of its tokens than it has
  // computed.
  void catch_up(Job& job);
  void end_load(Job& job);
  // Of the chunks that it would take over, how many other sequences hold already.
  int shared_chunks(const Job& job);
  // Those in memory that a waiting job would start from.
  int cached_tokens(const Job& job);

  // Enter what a job has computed, if its request allows: the full chunks, or all of it with its state.
  void enter_full_chunks(const Job& job);
  void enter_all(const Job& job);

  MemoryCache& memory() { return memory_; }
  DiskCache* disk() { return disk_ ? &*disk_ : nullptr; }
  const DiskCache* disk() const { return disk_ ? &*disk_ : nullptr; }
  void describe(CacheStatus& status);

 private:
  std::span<const Token> wanted(const Job& job) const;
  PrefixTree::Match find(const Job& job);
  // Cuts the match down to where a sequence can resume.
  SavedState* cut_to_resume_point(PrefixTree::Match& match);
  void start(Job& job);
  void resume(Job& job, PrefixTree::Match match);
  int reusable_tokens(const Job& job) const;
  PrefixTree::Match enter(const Job& job, int length);
  void save_state(const Job& job, PrefixNode& owner);

  Runner& runner_;
  const Plan& plan_;
  MemoryCache memory_;
  IndexLoader index_loader_;
  std::optional<DiskCache> disk_;
  Digest fingerprint_{};
  int save_interval_;
};

}  // namespace tidepool
