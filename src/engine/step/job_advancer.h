#pragma once

#include "engine/cache/prefix_cache.h"
#include "engine/step/step_sampler.h"
#include "text/tokenizer.h"

namespace tidepool {

// Applies a step's results to a job: tells the cache and the request of them, and sets the finish if it ends.
class JobAdvancer {
 public:
  JobAdvancer(const Tokenizer& tokenizer, PrefixCache& cache, int context_length, bool stateful)
      : tokenizer_(tokenizer), cache_(cache), context_length_(context_length), stateful_(stateful) {}

  // The job's sequence has grown by these.
  void add_rows(Job& job, int rows);
  // The reply's next token, or the one that the request forces in its place. It throws what a callback does.
  void add_token(Job& job, const Sampled& sampled) const;

 private:
  const Tokenizer& tokenizer_;
  PrefixCache& cache_;
  int context_length_;
  bool stateful_;
};

}  // namespace tidepool
