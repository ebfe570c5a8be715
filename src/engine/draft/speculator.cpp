#include "engine/draft/speculator.h"

#include <algorithm>
#include <bit>

namespace tidepool {

Speculator::Speculator(Runner& runner, const Plan& plan, MemoryCache& cache)
    : runner_(runner), plan_(plan), cache_(cache), drafter_(make_drafter(runner, plan)) {}

int Speculator::most_guesses(const Job& job) const {
  const KvConfig& kv = plan_.limits.kv;
  int most = kv.context - job.computed - 2;
  if (job.request.max_tokens)
    most = std::min(most, *job.request.max_tokens - static_cast<int>(job.reply.tokens.size()) - 1);
  // Chunks are scored from the row that fills them and from the row before a choice, so those two stay out of drafts.
  if (kv.scored()) {
    const int choice = std::max(job.next_rescore, kv.first_partial_position());
    most = std::min(most, std::min(choice, round_up(job.computed + 1, kChunkTokens)) - job.computed - 2);
  }
  return most;
}

// A step that reads a prompt is long anyway, and says nothing of what drafts cost.
std::vector<Draft> Speculator::draft(std::span<const ScheduledRows> turns) {
  std::vector<Draft> drafts(turns.size());
  chooser_ = nullptr;
  const auto at_reply_end = [](const ScheduledRows& turn) {
    return !turn.job->prefilling() && turn.job->computed + 1 == std::ssize(turn.job->tokens) &&
           turn.job->request.speculate;
  };
  const auto writers = static_cast<int>(turns.size());
  const int share = plan_.draft_width / writers;
  if (share == 0 || !std::ranges::all_of(turns, at_reply_end)) return drafts;
  watch_ = {};
  if (!plan_.settings.draft.fixed_width) chooser_ = &choosers_.try_emplace(writers, share).first->second;
  const int width = chooser_ != nullptr ? chooser_->next() : share;

  std::vector<int> guesses;
  int chunks = 0;
  for (const ScheduledRows& turn : turns) {
    const Job& job = *turn.job;
    int& own = guesses.emplace_back(std::min(width, most_guesses(job)));
    if (job.computed + drafter_->reach(own) > plan_.limits.kv.context) own = 0;
    chunks +=
        runner_.kv().chunks_needed(job.sequence, job.computed, job.computed + (own > 0 ? drafter_->reach(own) : 1));
  }
  if (!cache_.make_room(chunks)) return drafts;
  for (size_t i = 0; i < turns.size(); ++i) {
    if (guesses[i] > 0) drafts[i] = drafter_->propose(*turns[i].job, guesses[i]);
  }
  return drafts;
}

void Speculator::learn(std::span<const Draft> drafts, std::span<const uint64_t> kept) {
  if (chooser_ == nullptr) return;
  int widest = 0;
  int tokens = 0;
  for (size_t i = 0; i < drafts.size(); ++i) {
    chooser_->note_draft(drafts[i].guesses(), kept[i] >> 1);
    widest = std::max(widest, drafts[i].guesses());
    tokens += std::popcount(kept[i]);
  }
  chooser_->charge(widest, tokens / static_cast<double>(drafts.size()), watch_.seconds());
}

}  // namespace tidepool
