#pragma once

#include <vector>

#include "device/cuda/runtime/context.cuh"
#include "device/device.h"

namespace tidepool::cuda {

// The chunks that one sparse run keeps, in the form that attention walks. A list is a query block in one KV head.
struct BlockLists {
  BlockLists(Arena& arena, const AttentionShape& shape, const OpLimits& limits);

  // Fills the lists in, waits for that, and returns `needed` up to the run's end.
  std::vector<uint8_t> make(const Context& context, const AttendArgs& args, const PromptRun& run) const;

  int stride;       // one more than the most chunks
  int32_t* chunks;  // [list][stride], ascending
  int32_t* before;  // [list][stride]: how many of those come before each chunk
  uint8_t* needed;  // [stride]: whether any list has the chunk
};

}  // namespace tidepool::cuda
