#pragma once

#include <optional>

namespace tidepool {

// In tokens.
struct PoolLimits {
  int capacity = 0;
  int budgets_kept = 1;  // past its dense length, a job wants so many times its budget to stay in the pool
  int step_cost = 0;     // whose pages cross the bus in the time of a decode step
};

struct ScheduleLimits {
  int sequences = 0;  // jobs that may run at once
  int context_length = 0;
  int step_rows = 0;
  int chunks = 0;  // of all running jobs together; enough for one whole context
  int chunk_tokens = 0;
  bool stateful = false;           // a cached prefix then serves only up to a save point
  std::optional<PoolLimits> pool;  // unset if all chunks stay on the device
};

}  // namespace tidepool
