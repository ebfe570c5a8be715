#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <vector>

#include "base/digest.h"
#include "base/stopwatch.h"
#include "engine/request.h"
#include "kv/prefix/prefix_tree.h"

namespace tidepool {

// A request inside the engine.
struct Job {
  Request request;
  uint64_t number = 0;
  Digest root{};              // of its prefixes in the cache
  std::vector<Token> tokens;  // the prompt, and then the reply
  Reply reply;
  std::optional<Finish> finish;
  std::exception_ptr error;  // thrown by one of its callbacks

  // While it runs.
  int sequence = -1;
  int computed = 0;  // the leading tokens, which have keys and values
  Exactness exactness;
  std::vector<int> save_points;  // where it is yet to save its state, ascending
  std::vector<bool> recomputed;  // under cacheblend, the prompt's tokens that are never taken as moved text
  int pinned_tokens = 0;
  int sparse_end = 0;    // as in PrefillConfig
  int next_rescore = 0;  // a position
  int steps_passed_over = 0;

  bool started = false;
  Stopwatch age;
  PagingStats paging_before;

  int prompt_size() const { return reply.prompt_tokens; }
  bool prefilling() const { return computed < prompt_size(); }

  // Runs one of the request's callbacks. If it throws, this job fails and no other does.
  template <typename Call>
  void guarded(const Call& call) {
    try {
      call();
    } catch (const std::exception& thrown) {
      error = std::current_exception();
      reply.failure = thrown.what();
      finish = Finish::failed;
    }
  }
};

}  // namespace tidepool
