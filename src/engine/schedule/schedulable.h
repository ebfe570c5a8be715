#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tidepool {

enum class Phase : uint8_t { waiting, loading, prefill, decode };

// All that scheduling knows of a job. Lengths and positions count tokens.
struct Schedulable {
  uint64_t number = 0;         // in order of arrival
  bool background = false;     // runs only while no other job does
  int budget = 0;              // of its decode rows. A step has only one, so jobs that differ in it run apart.
  int context_per_budget = 0;  // unless 0, its budget grows to its length divided by this
  int prompt_tokens = 0;
  int max_tokens = 0;     // of the reply
  int sparse_end = 0;     // where its prefill becomes exact again, which no step may straddle
  int dense_length = 0;   // the first position at which a decode row may leave pages out
  int pinned_tokens = 0;  // at its start, which are never left out
  bool resumable = true;  // whether it finds in the cache what it leaves there
  bool rescores = false;  // whether its chunks are chosen now and then, past the dense length

  // Set by the scheduler. Times are seconds on its clock.
  double arrived_at = 0;
  bool running = false;
  int sequence = 0;  // its own while it runs
  int cached = 0;    // while it waits: the tokens that it would start from, when last looked up
  int preemptions = 0;
  int reply_to_prefill = 0;  // after a preemption: the tokens for which prefill gives the keys that decode gave
  int steps_passed_over = 0;
  bool in_slice = false;     // whether it may decode
  double waiting_since = 0;  // for a time slice

  // Raised by each step; `computed` by the cache too.
  int computed = 0;              // the leading tokens, which have keys and values
  int generated = 0;             // the reply's. They outlast a preemption, and are then computed again.
  std::vector<int> save_points;  // where its prefill is yet to stop and save recurrent state, ascending

  // While another thread works for it, it sits steps out.
  bool loading = false;       // its cached tokens. Set and cleared by the KvSpace.
  bool mask_is_late = false;  // that of its next token
  int next_rescore = 0;       // the position that needs a new choice of chunks

  bool ready() const { return !loading && !mask_is_late && !needs_rescore(); }
  bool needs_rescore() const { return rescores && !prefilling() && computed >= std::max(next_rescore, dense_length); }
  int grown_budget() const { return std::max(budget, context_per_budget > 0 ? computed / context_per_budget : 0); }
  // By a decode row.
  int tokens_read() const {
    return computed < dense_length ? computed : std::min(computed, pinned_tokens + grown_budget());
  }
  int prefill_end() const { return prompt_tokens + reply_to_prefill; }
  int left_to_prefill() const { return prefill_end() - computed; }
  bool prefilling() const { return computed < prefill_end(); }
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
