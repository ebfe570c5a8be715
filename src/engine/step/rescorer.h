#pragma once

#include <memory>

#include "base/wakeup.h"
#include "base/workers.h"
#include "engine/job.h"
#include "engine/scorer/chunk_scorer.h"
#include "plan/plan.h"

namespace tidepool {

// Renews the jobs' choices of chunks, under a policy that ranks them now and then. A scorer works on another thread.
class Rescorer {
 public:
  Rescorer(Runner& runner, const Plan& plan, const Tokenizer& tokenizer, Scorer* scorer, Wakeup wakeup);

  // Call it between steps. It never waits for the scorer, and returns whether it made the job ready.
  bool advance(Job& job);

 private:
  void ask_scorer(Job& job);

  Runner& runner_;
  const Plan& plan_;
  Wakeup wakeup_;
  std::unique_ptr<ChunkScorer> scorer_;
  Workers worker_{1};  // last, since its tasks use the others
};

}  // namespace tidepool
