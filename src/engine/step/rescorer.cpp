#include "engine/step/rescorer.h"

#include <algorithm>
#include <utility>

namespace tidepool {
namespace {

// The interval between two choices of chunks grows with the history, at this rate.
constexpr int kHistoryPerRescoredToken = 45;

}  // namespace

Rescorer::Rescorer(Runner& runner, const Plan& plan, const Tokenizer& tokenizer, Scorer* scorer, Wakeup wakeup)
    : runner_(runner), plan_(plan), wakeup_(std::move(wakeup)) {
  if (scorer != nullptr && scorer->plan().policy_sequences > 0)
    scorer_ = std::make_unique<ChunkScorer>(*scorer, tokenizer, plan.device.threads);
}

// Tokens newer than a choice rank first, so they must not come to fill the budget.
bool Rescorer::advance(Job& job) {
  if (!job.needs_rescore() || job.finish || job.loading || job.mask_is_late) return false;
  if (!job.is_partial(job.computed)) {
    job.next_rescore = job.computed + 1;
    return true;
  }
  if (!job.rescoring) {
    job.rescoring.emplace();
    if (scorer_) ask_scorer(job);
  }
  auto& [watch, future] = *job.rescoring;
  if (scorer_ && future.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  const std::vector<float> scores = scorer_ ? future.get() : std::vector<float>();
  runner_.kv().rescore({.sequence = job.sequence, .chunks = job.computed / kChunkTokens, .scores = scores});
  runner_.synchronize();
  ++job.reply.rescores;
  job.reply.rescore_seconds += watch.seconds();
  job.rescoring.reset();
  const int grown = std::min(job.computed / kHistoryPerRescoredToken, job.budget / 4);
  job.next_rescore = job.computed + std::max(plan_.rescore_tokens, grown);
  return true;
}

// The task owns all that it reads, since the job may end meanwhile.
void Rescorer::ask_scorer(Job& job) {
  std::vector history(job.tokens.begin(), job.tokens.begin() + job.computed + 1);
  const auto task = std::make_shared<std::packaged_task<std::vector<float>()>>(
      [this, sequence = job.sequence, owner = job.root, history = std::move(history)] {
        return scorer_->score(sequence, owner, history);
      });
  job.rescoring.value().scores = task->get_future();
  worker_.post([this, task] {
    (*task)();
    wakeup_.signal();
  });
}

}  // namespace tidepool
