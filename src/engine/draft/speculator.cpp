#include "engine/draft/speculator.h"

#include <algorithm>
#include <bit>

#include "engine/draft/buckets.h"

namespace tidepool {

Speculator::Speculator(Runner& runner, const Plan& plan, MemoryCache& cache)
    : runner_(runner), plan_(plan), cache_(cache), drafter_(make_drafter(runner, plan)) {}

int Speculator::most_candidates(const Job& job) const {
  const KvConfig& kv = plan_.limits.kv;
  int most = std::min(kv.context - job.computed - 2, job.tokens_left() - 1);
  // Chunks are scored from the row that fills them and from the row before a choice, so those two stay out of drafts.
  if (plan_.rescores()) {
    const int choice = std::max(job.next_rescore, job.dense_length);
    most = std::min(most, std::min(choice, round_up(job.computed + 1, kChunkTokens)) - job.computed - 2);
  }
  return most;
}

// A step that prefills is long anyway, and says nothing of what drafts cost.
std::vector<Draft> Speculator::draft(std::span<const ScheduledRows> step) {
  std::vector<Draft> drafts(step.size());
  chooser_ = nullptr;
  const auto may_draft = [](const ScheduledRows& scheduled) {
    const Job& job = Job::of(*scheduled.job);
    return !job.prefilling() && job.computed + 1 == job.length() && job.request.speculate;
  };
  const auto jobs = static_cast<int>(step.size());
  const int share = plan_.draft.width / jobs;
  if (share == 0 || !std::ranges::all_of(step, may_draft)) return drafts;
  watch_ = {};
  if (!plan_.draft.fixed_width) chooser_ = &choosers_.try_emplace(jobs, share).first->second;
  const int width = chooser_ != nullptr ? chooser_->next() : share;

  std::vector<int> widths;
  Room room;
  for (const ScheduledRows& scheduled : step) {
    const Job& job = Job::of(*scheduled.job);
    int& own = widths.emplace_back(std::min(width, most_candidates(job)));
    if (job.computed + drafter_->reach(own) > plan_.limits.kv.context) own = 0;
    const int rows = own > 0 ? drafter_->reach(own) : 1;
    room += runner_.allocator().room_needed(job.sequence, job.computed, job.computed + rows);
  }
  if (cache_.make_room(room) != Vacancy::enough) return drafts;
  for (size_t i = 0; i < step.size(); ++i) {
    if (widths[i] <= 0) continue;
    Job& job = Job::of(*step[i].job);
    const Stopwatch drafting;
    drafts[i] = drafter_->propose(job, widths[i]);
    job.reply.drafting_seconds += drafting.seconds();
  }
  const auto is_short = [&](const Draft& each) { return each.candidates() < width; };
  if (drafter_->is_ragged() && std::ranges::any_of(drafts, is_short)) cut_to_bucket(drafts);
  return drafts;
}

void Speculator::learn(std::span<const Draft> drafts, std::span<const uint64_t> accepted) {
  if (chooser_ == nullptr) return;
  int widest = 0;
  int tokens = 0;
  for (size_t i = 0; i < drafts.size(); ++i) {
    chooser_->note_draft(drafts[i].candidates(), accepted[i] >> 1);
    widest = std::max(widest, drafts[i].candidates());
    tokens += std::popcount(accepted[i]);
  }
  chooser_->charge(widest, tokens / static_cast<double>(drafts.size()), watch_.seconds());
}

}  // namespace tidepool
