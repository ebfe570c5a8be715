#pragma once

#include <optional>

#include "engine/cache/disk_cache.h"
#include "engine/cache/memory_cache.h"
#include "engine/job.h"
#include "engine/status.h"
#include "plan/planner.h"

namespace tidepool {

// Lets a job start where earlier ones, in this process or another, have been.
class PrefixCache {
 public:
  PrefixCache(Runner& runner, const Plan& plan);

  Digest root_for(const Request& request) const;

  // Moves a running job ahead, if the cache has more of its tokens than it holds. The first call also asks the disk.
  void catch_up(Job& job, bool first);
  // Of the chunks that it would take over, how many other sequences hold already.
  int shared_chunks(const Job& job);

  // Enters what a job holds: its full chunks, or all of it with its state.
  void enter_full_chunks(const Job& job);
  void enter_all(const Job& job);

  MemoryCache& memory() { return memory_; }
  DiskCache* disk() { return disk_ ? &*disk_ : nullptr; }
  void describe(CacheStatus& status);

 private:
  std::span<const Token> wanted(const Job& job) const;
  PrefixTree::Match find(const Job& job);
  // Cuts the match down to where a sequence can resume.
  SavedState* cut_to_resume_point(PrefixTree::Match& match) const;
  int reusable_tokens(const Job& job) const;
  PrefixTree::Match enter(const Job& job, int length);

  Runner& runner_;
  const Plan& plan_;
  MemoryCache memory_;
  std::optional<DiskCache> disk_;
  Digest fingerprint_{};
  int save_interval_;
};

}  // namespace tidepool
