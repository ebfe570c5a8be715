#pragma once

#include <cstdint>
#include <vector>

namespace tidepool {

enum class Phase : uint8_t { waiting, loading, prefill, decode };

// All that scheduling knows of a job. Lengths and positions count tokens.
struct Schedulable {
  uint64_t number = 0;      // in order of arrival
  bool background = false;  // runs only while no other job does
  int budget = 0;           // of its decode rows. A step has only one, so jobs that differ in it run apart.
  int prompt_tokens = 0;
  int max_tokens = 0;  // of the reply
  int sparse_end = 0;  // where its prefill becomes exact again, which no step may straddle

  // Set by the scheduler.
  bool running = false;
  int sequence = 0;  // its own while it runs
  int steps_passed_over = 0;

  // Raised by each step; `computed` by the cache too.
  int computed = 0;              // the leading tokens, which have keys and values
  int generated = 0;             // the reply's. They outlast a preemption, and are then computed again.
  std::vector<int> save_points;  // where its prefill is yet to stop and save recurrent state, ascending

  // While another thread works for it, it sits steps out.
  bool loading = false;       // its cached tokens. Set and cleared by the KvSpace.
  bool mask_is_late = false;  // that of its next token

  bool ready() const { return !loading && !mask_is_late; }
  int left_to_prefill() const { return prompt_tokens - computed; }
  bool prefilling() const { return computed < prompt_tokens; }
  Phase phase() const {
    if (!running) return Phase::waiting;
    if (loading) return Phase::loading;
    return prefilling() ? Phase::prefill : Phase::decode;
  }
};

// One job's part of a step: the rows that follow its computed tokens.
struct ScheduledRows {
  Schedulable* job;
  int rows;
};

}  // namespace tidepool
