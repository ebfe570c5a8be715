#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/schedule/kv_space.h"
#include "engine/schedule/limits.h"

namespace tidepool {

// Jobs whose pages do not fit the pool together would fetch them across the bus in every step. So they decode one after
// another, in time slices that are long beside the time that it takes to refill the pool.
class TimeSlicer {
 public:
  TimeSlicer(const ScheduleLimits& limits, const KvSpace& space) : limits_(limits), space_(space) {}

  // Sets `in_slice`. If any job is in its decode phase, at least one has it.
  void choose_jobs(std::span<Schedulable* const> running, double now);
  // Whether the next decode step is the first of a slice, whose time then decides the slice's length.
  bool refills_pool() const { return !first_step_seconds_; }
  // What a step with decode rows took.
  void charge(double seconds);

 private:
  double slice_seconds(double first_step) const;
  bool all_fit(std::span<Schedulable* const> running) const;
  void fill_slice(std::vector<Schedulable*>& members, std::vector<Schedulable*> others) const;
  int tokens_kept(const Schedulable& job, std::span<Schedulable* const> beside = {}) const;

  ScheduleLimits limits_;
  const KvSpace& space_;
  double slice_began_at_ = 0;
  std::optional<double> first_step_seconds_ = 0;
  int left_out_ = 0;  // jobs
};

}  // namespace tidepool
