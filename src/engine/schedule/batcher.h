#pragma once

#include <span>
#include <vector>

#include "engine/schedule/kv_space.h"
#include "engine/schedule/limits.h"

namespace tidepool {

// Divides each step among the running jobs. Every one that decodes gets a row, and prefills share what is left.
class Batcher {
 public:
  Batcher(const ScheduleLimits& limits, const KvSpace& space) : limits_(limits), space_(space) {}

  // `running` is in order of admission, and not empty. Decode rows come first in the result.
  std::vector<ScheduledRows> choose_rows(std::span<Schedulable* const> running);
  // What the last step took.
  void charge(double seconds);

 private:
  bool waits_for_shared_prefix(const Schedulable& job, std::span<Schedulable* const> running);
  void add_prefills(std::vector<Schedulable*> prefills, int free_rows, std::vector<ScheduledRows>& step);

  ScheduleLimits limits_;
  const KvSpace& space_;
  bool last_had_long_prefill_ = false;
  double seconds_owed_to_decode_ = 0;
};

}  // namespace tidepool
