#pragma once

#include "engine/cache/prefix_cache.h"
#include "engine/schedule/kv_space.h"

namespace tidepool {

// The scheduler's view of a runner's chunks and of its prefix cache.
class CachedKvSpace final : public KvSpace {
 public:
  CachedKvSpace(Runner& runner, const ReuseRules& rules, PrefixCache& cache)
      : runner_(runner), rules_(rules), cache_(cache) {}

  int used_chunks() const override { return runner_.allocator().used_chunks(); }
  int cached_tokens(const Schedulable& job) override { return cache_.cached_tokens(Job::of(job)); }
  int shared_chunks(const Schedulable& job) override { return cache_.shared_chunks(Job::of(job)); }
  int common_chunks(const Schedulable& one, const Schedulable& other) const override;
  int common_tokens(const Schedulable& follower, const Schedulable& leader) const override;

  void attach(Schedulable& job) override;
  void catch_up(Schedulable& job) override { cache_.catch_up(Job::of(job)); }
  void detach(Schedulable& job) override;

  Vacancy make_room(std::span<const ScheduledRows> step) override;
  void unshare_chunk() override { cache_.memory().evict_any(); }

 private:
  Runner& runner_;
  const ReuseRules& rules_;
  PrefixCache& cache_;
};

}  // namespace tidepool
