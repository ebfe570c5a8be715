#include "engine/cache/cached_kv_space.h"

#include <algorithm>

namespace tidepool {

int CachedKvSpace::common_chunks(const Schedulable& one, const Schedulable& other) const {
  return shared_prefix(runner_.allocator().chunks(one.sequence), runner_.allocator().chunks(other.sequence));
}

// The last token of a prompt is always computed, for its logits.
int CachedKvSpace::common_tokens(const Schedulable& follower, const Schedulable& leader) const {
  const Job& taker = Job::of(follower);
  const Job& giver = Job::of(leader);
  if (!taker.request.read_cache || !giver.request.write_cache || taker.root != giver.root) return 0;
  return std::min(shared_prefix(taker.request.prompt, giver.request.prompt), taker.prompt_tokens - 1);
}

// Loading from the cache counts as prefill, so the time in the queue ends before it.
void CachedKvSpace::attach(Schedulable& job) {
  Job& own = Job::of(job);
  if (!own.started()) own.reply.queue_seconds = own.age.seconds();
  cache_.attach(own);
}

void CachedKvSpace::detach(Schedulable& job) {
  Job& own = Job::of(job);
  cache_.end_load(own);
  cache_.enter_all(own);
  runner_.rewind(own.sequence, {});
  own.computed = own.next_rescore = 0;
  own.exactness = {};
  own.rescoring.reset();
}

Vacancy CachedKvSpace::make_room(std::span<const ScheduledRows> step) {
  Room room;
  for (const auto& [job, rows] : step)
    room += runner_.allocator().room_needed(job->sequence, job->computed, job->computed + rows);
  return cache_.memory().make_room(room);
}

}  // namespace tidepool
