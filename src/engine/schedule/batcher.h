#pragma once

#include <span>
#include <vector>

#include "engine/job.h"

namespace tidepool {

// The rows of one job in a step.
struct ScheduledRows {
  Job* job;
  int rows;
};

// Chooses the rows of each step, in numbers alone. Every job that writes gets a row; prompts share what is left.
class Batcher {
 public:
  Batcher(int step_rows, bool stateful) : step_rows_(step_rows), stateful_(stateful) {}

  // `running` is in order of arrival. Those that write come first in the result, which is never empty.
  std::vector<ScheduledRows> plan(std::span<Job* const> running);
  // What the last step took.
  void charge(double seconds);

 private:
  bool follows_another(Job& job, std::span<Job* const> running) const;

  int step_rows_;
  bool stateful_;
  bool last_read_long_prompt_ = false;
  double seconds_owed_to_writers_ = 0;
};

}  // namespace tidepool
