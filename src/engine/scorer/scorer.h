#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "base/digest.h"
#include "model/runner.h"
#include "plan/scorer_plan.h"
#include "text/tokenizer.h"

namespace tidepool {

// The scorer, loaded. It has a device of its own, so any thread may use it while the target runs.
class Scorer {
 public:
  Scorer(const ScorerPlan& plan, const DeviceOptions& device, const Progress& progress = {});

  // Prefills a part of a text, and then each question as if it came next. Returns for each question the share of its
  // attention that each of the part's tokens drew, as a sum over heads. A part is not prefilled again if it is the last
  // call's and has the same `owner`. `on_step` gets the tokens prefilled so far, also while another call runs, and may
  // throw.
  std::vector<std::vector<float>> weigh(const Digest& owner, std::span<const Token> part,
                                        std::span<const std::vector<Token>> questions,
                                        const std::function<void(int)>& on_step);

  const ScorerPlan& plan() const { return plan_; }
  const Model& model() const { return runner_.model(); }

  // For the drafter policy's sequences.
  template <typename Use>
  void with_runner(const Use& use) {
    const std::lock_guard lock(mutex_);
    use(runner_);
  }

 private:
  void read_part(std::span<const Token> part, const std::function<void(int)>& on_step);

  ScorerPlan plan_;
  std::unique_ptr<Device> device_;
  std::timed_mutex mutex_;  // guards the rest
  Runner runner_;
  Digest part_name_{};
  Snapshot after_part_;
};

// Calls its argument with the scorer, which it may have to load for that time.
using ScorerLender = std::function<void(const std::function<void(Scorer&)>&)>;

}  // namespace tidepool
