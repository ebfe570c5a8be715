#pragma once

namespace tidepool {

struct ScheduleLimits {
  int sequences = 0;  // jobs that may run at once
  int context_length = 0;
  int step_rows = 0;
  int chunks = 0;  // of all jobs and the cache together; enough for one whole context
  int chunk_tokens = 0;
  bool stateful = false;  // a cached prefix then serves only up to a save point
};

}  // namespace tidepool
