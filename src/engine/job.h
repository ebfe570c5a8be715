#pragma once

#include <exception>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "base/digest.h"
#include "base/stopwatch.h"
#include "device/attention_ops.h"
#include "device/buffer.h"
#include "engine/request.h"
#include "engine/schedule/schedulable.h"
#include "engine/step/mask.h"
#include "kv/prefix/prefix_tree.h"

namespace tidepool {

// A choice of chunks that is under way.
struct Rescoring {
  Stopwatch age;
  std::future<std::vector<float>> scores;  // from the scorer, if the policy has one
};

// A request inside the engine.
struct Job : Schedulable {
  // An engine schedules nothing but jobs.
  static Job& of(Schedulable& job) { return static_cast<Job&>(job); }
  static const Job& of(const Schedulable& job) { return static_cast<const Job&>(job); }

  Request request;
  Digest root{};  // of its prefixes in the cache
  Recall recall;  // at its budget
  Stopwatch age;

  std::vector<Token> tokens;  // the prompt, and then the reply
  Reply reply;
  std::optional<Finish> finish;
  std::optional<PagingStats> paging_at_start;  // set by its first step
  std::vector<bool> recomputed;  // under cacheblend, the prompt's tokens that are never taken as moved text

  FutureMask mask;                            // of its next token, under a constraint
  std::shared_ptr<const Buffer> held_logits;  // of that token, while the mask is late

  // Of its sequence, so a preemption resets them.
  Exactness exactness;
  std::optional<Rescoring> rescoring;

  bool started() const { return paging_at_start.has_value(); }
  int length() const { return static_cast<int>(tokens.size()); }
  int tokens_left() const { return max_tokens - generated; }
  // Whether a decode row there leaves pages out.
  bool is_partial(int position) const { return !recall.candidates(position, pinned_tokens).empty(); }
  bool is_cancelled() const { return request.cancelled && request.cancelled(); }

  // A row is exact if it and all before it attend to everything. Rows that follow a preemption or the reply's end yield
  // no token, and are no steps of the reply.
  void count_decode_row(int position) {
    const bool partial = is_partial(position);
    if (!partial && exactness.tokens == position) ++exactness.tokens;
    if (position + 1 < length() || finish) return;
    reply.partial_steps += partial ? 1 : 0;
    if (partial) reply.budget = recall.budget_pages(position) * kPageTokens;
    ++reply.decode_steps;
  }

  // Runs one of the request's callbacks. If it throws, this job fails and no other does.
  template <typename Call>
  void guarded(const Call& call) {
    try {
      call();
    } catch (const std::exception& thrown) {
      reply.failure = thrown.what();
      finish = Finish::failed;
    }
  }
};

}  // namespace tidepool
