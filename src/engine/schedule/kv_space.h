#pragma once

#include <span>

#include "engine/schedule/schedulable.h"
#include "kv/chunk_allocator.h"

namespace tidepool {

// The chunks that hold keys and values, and the prefix cache that keeps the idle ones, as scheduling sees them.
class KvSpace {
 public:
  // By running jobs.
  virtual int used_chunks() const = 0;
  // Those that a waiting job would start from.
  virtual int cached_tokens(const Schedulable& job) = 0;
  // Of the cached chunks that a waiting job would start from, those that running jobs hold already.
  virtual int shared_chunks(const Schedulable& job) = 0;
  // The leading chunks that two running jobs both hold.
  virtual int common_chunks(const Schedulable& one, const Schedulable& other) const = 0;
  // How much of its prompt `follower` could take from the cache once `leader` has been prefilled.
  virtual int common_tokens(const Schedulable& follower, const Schedulable& leader) const = 0;

  // Fills a job's new sequence with what is cached of its tokens, or begins to and marks the job as loading.
  virtual void attach(Schedulable& job) = 0;
  // Moves a job ahead, if more of its tokens have been cached since. Ends its loading once that is done.
  virtual void catch_up(Schedulable& job) = 0;
  // Leaves a job's tokens to the cache, and empties its sequence. Ends its loading at once.
  virtual void detach(Schedulable& job) = 0;

  // Evicts idle chunks until the step has the free ones that it takes. They are lacking if running jobs hold too many.
  virtual Vacancy make_room(std::span<const ScheduledRows> step) = 0;
  // Drops a chunk in use from the cache. That frees nothing, but its job may then write to it without making a copy.
  virtual void unshare_chunk() = 0;

 protected:
  ~KvSpace() = default;
};

}  // namespace tidepool
