#pragma once

#include <deque>
#include <span>
#include <vector>

#include "engine/schedule/batcher.h"

namespace tidepool {

// Decides which jobs run: first come, first served while there are sequences and chunks, and the newest is preempted
// when chunks run out. It owns no job.
class Scheduler {
 public:
  Scheduler(const ScheduleLimits& limits, KvSpace& space);

  // Returns the background job that this one has crowded out, which the caller is to end, or else null.
  Schedulable* add(Schedulable& job);
  // The caller empties its sequence, if it runs.
  void remove(Schedulable& job);

  // The next step, decode rows first, for which enough chunks are free. Empty only if no job is ready.
  std::vector<ScheduledRows> schedule();
  // What that step took.
  void charge(double seconds) { batcher_.charge(seconds); }

  // Those that run, then those that wait, each in their order.
  std::vector<Schedulable*> jobs() const;

 private:
  using Queue = std::deque<Schedulable*>;

  Queue& queue_for(const Schedulable& job) { return job.background ? background_ : waiting_; }
  void admit();
  bool can_admit(const Schedulable& job);
  int chunks_promised(const Schedulable& job) const;
  bool make_room(std::span<const ScheduledRows> step);
  void preempt(Schedulable& job);

  ScheduleLimits limits_;
  KvSpace& space_;
  Batcher batcher_;

  std::vector<Schedulable*> running_;  // in order of admission
  Queue waiting_;
  Queue background_;
  std::vector<int> free_sequences_;
};

}  // namespace tidepool
