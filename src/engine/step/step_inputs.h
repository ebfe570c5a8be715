#pragma once

#include <memory>
#include <vector>

#include "engine/cache/memory_cache.h"
#include "engine/draft/draft.h"
#include "engine/scorer/chunk_scorer.h"
#include "plan/plan.h"

namespace tidepool {

// Makes the model's inputs for jobs' rows, after whatever must precede those: relocating keys, or scoring chunks. It
// notes in each reply what the rows approximate.
class StepInputs {
 public:
  StepInputs(Runner& runner, const Plan& plan, const Tokenizer& tokenizer, MemoryCache& cache, Scorer* scorer);

  // This may run steps of its own, so it comes before any input of the step is made.
  void prepare_prefill(Job& job, int rows);
  // One span, or several if moved text lies between them. The last ends where the rows do.
  std::vector<SequenceInput> prefill(Job& job, int rows);
  // The job's next row, or its draft, which must outlive the result.
  SequenceInput decode(Job& job, const Draft& draft);

 private:
  bool may_move(const Job& job) const;
  void rescore(Job& job);

  Runner& runner_;
  const Plan& plan_;
  MemoryCache& cache_;
  std::unique_ptr<ChunkScorer> scorer_;
};

}  // namespace tidepool
