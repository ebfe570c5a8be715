#pragma once

#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "engine/schedule/batcher.h"

namespace tidepool {

// Decides which jobs run. It admits them by their deadlines while there are sequences and chunks, preempts a long
// prefill for a short one, and preempts the newest job when chunks run out. It owns no job.
class Scheduler {
 public:
  using Clock = std::function<double()>;  // seconds

  Scheduler(const ScheduleLimits& limits, KvSpace& space, Clock clock);

  // Returns the background job that this one has crowded out, which the caller is to end, or else null.
  Schedulable* add(Schedulable& job);
  // The caller empties its sequence, if it runs.
  void remove(Schedulable& job);

  // The next step, decode rows first, for which enough chunks are free. Empty only while a job is not ready, or if
  // there is none.
  std::vector<ScheduledRows> schedule();
  // What that step took.
  void charge(double seconds) { batcher_.charge(seconds); }

  // Those that run, then those that wait, each in their order.
  std::vector<Schedulable*> jobs() const;

 private:
  using Queue = std::deque<Schedulable*>;

  Queue& queue_for(const Schedulable& job) { return job.background ? background_ : waiting_; }
  std::vector<ScheduledRows> those_with_room(std::span<const ScheduledRows> step);
  void admit_waiting();
  void admit(Schedulable& job);
  bool fits(const Schedulable& job, const Schedulable* leaving);
  bool may_pass(const Schedulable& job, const Schedulable& blocked) const;
  Schedulable* victim_for(const Schedulable& job) const;
  int chunks_promised(const Schedulable& job) const;
  void preempt(Schedulable& job);

  ScheduleLimits limits_;
  KvSpace& space_;
  Clock clock_;
  Batcher batcher_;

  std::vector<Schedulable*> running_;  // in order of admission
  Queue waiting_;
  Queue background_;
  std::vector<int> free_sequences_;
  bool may_admit_ = false;  // admission searches the cache, so it is not tried after mere decode steps
};

}  // namespace tidepool
