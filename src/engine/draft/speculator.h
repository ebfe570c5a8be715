#pragma once

#include <map>
#include <memory>

#include "base/stopwatch.h"
#include "engine/cache/memory_cache.h"
#include "engine/draft/drafters.h"
#include "engine/draft/lookup.h"
#include "engine/draft/width_chooser.h"

namespace tidepool {

// Decides for each step who drafts and how much. Lookup costs nothing and knows its chances, so it bids first, with
// a width for each job. A model drafts if it has been gaining more than that promises.
class Speculator {
 public:
  Speculator(Runner& runner, const Plan& plan, MemoryCache& cache);

  // One for each job of the step; those without candidates are to be left out. It frees the chunks that they need.
  std::vector<Draft> draft(std::span<const ScheduledRows> step);
  // Once the step is over: the rows of each draft that were accepted, a bit for each.
  void learn(std::span<const Draft> drafts, std::span<const uint64_t> accepted);
  // Whether lookup would now draft for a lone job.
  bool finds_match(Job& job);

 private:
  struct Offer {
    std::vector<Draft> drafts;
    double gain = 1;
  };

  int most_candidates(const Job& job) const;
  Offer look_up(std::span<const ScheduledRows> step);
  std::vector<Draft> ask_model(std::span<const ScheduledRows> step, int width);
  bool make_room(std::span<const ScheduledRows> step, std::span<const int> more_rows);

  Runner& runner_;
  const Plan& plan_;
  MemoryCache& cache_;
  Lookup lookup_;
  std::unique_ptr<Drafter> drafter_;      // null without a model
  std::map<int, WidthChooser> choosers_;  // by the number of requests in a step
  WidthChooser* chooser_ = nullptr;       // of this step
  Stopwatch watch_;
};

}  // namespace tidepool
