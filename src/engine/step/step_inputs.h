#pragma once

#include <vector>

#include "engine/cache/memory_cache.h"
#include "engine/draft/draft.h"
#include "plan/plan.h"

namespace tidepool {

// Makes the model's inputs for jobs' rows, after relocating the keys of moved text. It notes in each reply what the
// rows approximate.
class StepInputs {
 public:
  StepInputs(Runner& runner, const Plan& plan, MemoryCache& cache) : runner_(runner), plan_(plan), cache_(cache) {}

  // This may run steps of its own, so it comes before any input of the step is made.
  void prepare_prefill(Job& job, int rows);
  // One span, or several if moved text lies between them. The last ends where the rows do.
  std::vector<SequenceInput> prefill(Job& job, int rows);
  // The job's next row, or its draft, which must outlive the result.
  static SequenceInput decode(Job& job, const Draft& draft);

 private:
  Runner& runner_;
  const Plan& plan_;
  MemoryCache& cache_;
};

}  // namespace tidepool
