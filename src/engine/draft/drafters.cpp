#include "engine/draft/drafters.h"

#include <algorithm>
#include <cmath>

#include "engine/draft/ddtree.h"
#include "model/draft/block_model.h"

// The drafters that run a model. Under sampling they all draw with the noise that the target will use at the same
// position, so where the two agree on the odds, they agree on the token.
namespace tidepool {
namespace {

std::vector<SampleRow> samples_ahead(const Job& job, int count) {
  std::vector<SampleRow> samples;
  samples.reserve(count);
  for (int i = 0; i < count; ++i) samples.push_back(unedited_sample_row(job.request.sampling, job.tokens.size() + i));
  return samples;
}

// The candidates keep their total, and share it out as the noise makes likely.
void anticipate_noise(const SampleRow& sample, std::vector<DraftCandidate>& candidates) {
  constexpr float kTiny = 1e-30F;
  float total = kTiny;
  for (DraftCandidate& candidate : candidates) {
    total += std::exp(candidate.logprob);
    candidate.logprob = candidate.logprob / sample.temperature -
                        std::log(-std::log(sampling_uniform(sample.noise_key, candidate.token)));
  }
  const float peak = std::max(std::ranges::max(candidates, {}, &DraftCandidate::logprob).logprob, -1 / kTiny);
  float sum = kTiny;
  for (const DraftCandidate& candidate : candidates) sum += std::exp(candidate.logprob - peak);
  for (DraftCandidate& candidate : candidates)
    candidate.logprob = std::fmin(candidate.logprob - peak + std::log(total / sum), 0.0F);
}

// DFlash.
class BlockDrafter final : public Drafter {
 public:
  BlockDrafter(BlockDraftModel& model, bool makes_trees) : model_(model), makes_trees_(makes_trees) {}

  Draft propose(const Job& job, int width) override {
    const std::vector<DraftCandidate> all = model_.draft_block(job.sequence, job.computed, job.tokens.back());
    std::vector<std::vector<DraftCandidate>> levels;
    for (const SampleRow& sample : samples_ahead(job, static_cast<int>(all.size()) / kTopTokens)) {
      const auto own = std::span(all).subspan(levels.size() * kTopTokens, kTopTokens);
      std::vector<DraftCandidate>& level = levels.emplace_back(own.begin(), own.end());
      if (sample.temperature > 0) anticipate_noise(sample, level);
      std::ranges::sort(level, std::greater(), &DraftCandidate::logprob);
      if (!makes_trees_) level.resize(1);
    }
    return build_tree(job.tokens.back(), levels, width);
  }

  int reach(int width) const override { return std::max(width + 1, model_.rows()); }

 private:
  BlockDraftModel& model_;
  bool makes_trees_;
};

// An ordinary small model, or a prediction head.
class ChainDrafter final : public Drafter {
 public:
  ChainDrafter(ChainDraftModel& model, int vocabulary) : model_(model), vocabulary_(vocabulary) {}

  Draft propose(const Job& job, int width) override {
    std::vector<Token> chain =
        model_.draft_chain(job.sequence, job.computed, job.tokens.back(), samples_ahead(job, width));
    for (Token& token : chain) token = std::min(token, vocabulary_ - 1);
    return Draft::chain(job.tokens.back(), chain);
  }

 private:
  ChainDraftModel& model_;
  int vocabulary_;  // the target's
};

// The target itself, attending only to the pages that the index ranks best. Each pass runs the chain so far as a draft,
// which leaves the sequence as it was.
class SelfDrafter final : public Drafter {
 public:
  SelfDrafter(Runner& runner, const Plan& plan) : runner_(runner), plan_(plan) {}

  Draft propose(const Job& job, int width) override {
    Draft draft = Draft::chain(job.tokens.back(), {});
    const Recall recall = plan_.draft.recall;
    if (recall.candidates(job.computed, job.pinned_tokens).empty()) return draft;
    const std::vector<SampleRow> samples = samples_ahead(job, width);
    runner_.set_recall(recall);
    while (draft.candidates() < width) {
      const SequenceInput rows{.sequence = job.sequence,
                               .kind = SpanKind::draft,
                               .tokens = draft.tokens,
                               .pinned_tokens = job.pinned_tokens};
      runner_.forward({&rows, 1}, std::span(samples).first(draft.rows()));
      draft.add(runner_.read_samples().back(), draft.rows() - 1);
    }
    runner_.set_recall(plan_.limits.kv.recall);
    return draft;
  }

 private:
  Runner& runner_;
  const Plan& plan_;
};

}  // namespace

std::unique_ptr<Drafter> make_drafter(Runner& runner, const Plan& plan) {
  switch (plan.draft.source) {
    case DraftPlan::Source::self:
      return std::make_unique<SelfDrafter>(runner, plan);
    case DraftPlan::Source::model:
      if (auto* block = dynamic_cast<BlockDraftModel*>(runner.drafter()))
        return std::make_unique<BlockDrafter>(*block, plan.draft.trees);
      return std::make_unique<ChainDrafter>(dynamic_cast<ChainDraftModel&>(*runner.drafter()),
                                            runner.model().vocabulary);
    case DraftPlan::Source::lookup:
    case DraftPlan::Source::none:
      break;
  }
  return nullptr;
}

}  // namespace tidepool
