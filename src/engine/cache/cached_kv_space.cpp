#include "engine/cache/cached_kv_space.h"

#include <algorithm>

#include "engine/cache/moved_text.h"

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
  if (own.reply.partial_steps > 0) runner_.kv().take_unread(own.sequence, own.reply.unread);
  cache_.end_load(own);
  cache_.enter_all(own);
  runner_.rewind(own.sequence, {});
  own.computed = own.next_rescore = 0;
  own.exactness = {};
  own.rescoring.reset();
}

// A job's slots are pinned while it prefills: for a save point, and for its end. So no decode row waits for one.
Vacancy CachedKvSpace::make_room(std::span<const ScheduledRows> step) {
  MemoryCache& memory = cache_.memory();
  Room room;
  std::optional<int> states;
  for (const auto& [job, rows] : step) {
    room += runner_.allocator().room_needed(job->sequence, job->computed, job->computed + rows);
    if (!job->prefilling()) continue;
    states = states.value_or(0) + (job->save_points.empty() ? 0 : 1) + (job->computed == 0 ? 1 : 0);
    if (memory.make_room(room_to_weigh(runner_, rules_, Job::of(*job), rows)) == Vacancy::coming)
      return Vacancy::coming;
  }
  return !states || memory.prepare_slots(*states) ? memory.make_room(room) : Vacancy::coming;
}

}  // namespace tidepool
