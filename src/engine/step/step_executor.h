#pragma once

#include <cstdint>
#include <span>

#include "engine/draft/speculator.h"
#include "engine/step/job_advancer.h"
#include "engine/step/step_inputs.h"

namespace tidepool {

// Runs what the scheduler has chosen as one ragged batch of prefill, decode and draft rows.
class StepExecutor {
 public:
  StepExecutor(Runner& runner, const Plan& plan, const Tokenizer& tokenizer, PrefixCache& cache, const Wakeup& wakeup);

  struct Done {
    int steps = 1;  // more if a lone reply ran ahead
    int prefill_rows = 0;
  };

  // The chunks that the rows need must be free. Sets the finish of each job that ends.
  Done run(std::span<const ScheduledRows> step);
  // Gives a job its next token if that waited for a mask which has now come.
  void take_late_token(Job& job);

 private:
  void take_token(Job& job, int output, StepSampler& sampler);
  uint64_t verify(Job& job, const Draft& draft, int first_output, StepSampler& sampler);
  int steps_ahead(const Job& job) const;
  int run_ahead(Job& job, StepSampler& sampler);

  Runner& runner_;
  const Plan& plan_;
  Speculator speculator_;
  StepInputs inputs_;
  JobAdvancer advancer_;
  MaskMaker masks_;
};

}  // namespace tidepool
