#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/schedule/schedulable.h"
#include "kv/paging_stats.h"

// What an engine is doing. It holds no one's text.
namespace tidepool {

struct RequestStatus {
  uint64_t number = 0;  // in order of arrival
  Phase phase = Phase::waiting;
  bool background = false;
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int computed_tokens = 0;  // of the prompt and the reply, those that have keys and values
  int reply_tokens = 0;
  double seconds = 0;  // since it arrived
  double decode_tokens_per_second = 0;
  double tokens_per_step = 1;
  // If asked for. For each chunk of the computed tokens, the share of its pages that is on the device.
  std::vector<float> residency;
};

struct CacheStatus {
  int live_tokens = 0;    // the room for requests; what they leave free holds cached text
  int used_tokens = 0;    // by requests
  int cached_tokens = 0;  // in memory, for later requests
  int checkpoints = 0;    // of recurrent state
  size_t host_bytes = 0;  // of chunks and checkpoints
  size_t disk_bytes = 0;
  uint64_t hits = 0;  // requests that found something
  uint64_t approximate_hits = 0;
  uint64_t misses = 0;
  uint64_t evictions = 0;  // chunks dropped from memory
};

// Since the start.
struct EngineTotals {
  uint64_t requests = 0;  // finished, without those in the background
  uint64_t cancelled = 0;
  uint64_t prompt_tokens = 0;
  uint64_t cached_tokens = 0;
  uint64_t prefill_tokens = 0;  // in the background too
  uint64_t generated_tokens = 0;
  uint64_t drafted_tokens = 0;
  uint64_t accepted_tokens = 0;
  uint64_t steps = 0;
  double prefill_seconds = 0;  // in steps that have prefill rows
  double decode_seconds = 0;   // in the others
  PagingStats paging;
};

struct EngineStatus {
  std::vector<RequestStatus> requests;
  CacheStatus cache;
  EngineTotals totals;
};

}  // namespace tidepool
