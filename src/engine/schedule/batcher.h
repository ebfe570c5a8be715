#pragma once

#include <span>
#include <vector>

#include "engine/schedule/kv_space.h"
#include "engine/schedule/limits.h"
#include "engine/schedule/time_slicer.h"

namespace tidepool {

// Divides each step among the running jobs. Every one that decodes in this time slice gets a row, and prefills share
// what is left.
class Batcher {
 public:
  Batcher(const ScheduleLimits& limits, const KvSpace& space)
      : limits_(limits), space_(space), slicer_(limits, space) {}

  // `running` is in order of admission, and not empty. Decode rows come first in the result.
  std::vector<ScheduledRows> choose_rows(std::span<Schedulable* const> running, double now);
  // What the last step took.
  void charge(double seconds);

  // Whether what is left of its prefill takes several steps.
  bool is_long(const Schedulable& job) const { return job.left_to_prefill() > limits_.step_rows; }

 private:
  int short_step_rows() const;
  int rows_worth_sharing(std::span<Schedulable* const> prefills) const;
  bool waits_for_shared_prefix(const Schedulable& job, std::span<Schedulable* const> running);
  void sort_prefills(std::vector<Schedulable*>& prefills) const;
  void add_prefills(std::vector<Schedulable*> prefills, int most_rows, std::vector<ScheduledRows>& step);

  ScheduleLimits limits_;
  const KvSpace& space_;
  TimeSlicer slicer_;
  int steps_in_order_ = 0;  // with prefill rows, since the last for a job that was long passed over
  bool last_had_decode_ = false;
  bool last_had_long_prefill_ = false;
  double seconds_owed_to_decode_ = 0;
};

}  // namespace tidepool
