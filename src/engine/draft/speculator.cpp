#include "engine/draft/speculator.h"

#include <algorithm>
#include <bit>

#include "engine/draft/row_auction.h"

namespace tidepool {
namespace {

bool may_draft(const ScheduledRows& scheduled) {
  const Job& job = Job::of(*scheduled.job);
  return !job.prefilling() && job.computed + 1 == job.length() && job.request.speculate;
}

}  // namespace

Speculator::Speculator(Runner& runner, const Plan& plan, MemoryCache& cache)
    : runner_(runner),
      plan_(plan),
      cache_(cache),
      lookup_(plan.limits.kv.sequences),
      drafter_(make_drafter(runner, plan)) {}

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

std::vector<Draft> Speculator::draft(std::span<const ScheduledRows> step) {
  chooser_ = nullptr;
  watch_ = {};
  const auto jobs = static_cast<int>(step.size());
  const int share = plan_.draft.width / jobs;
  // A step that prefills says nothing of what a model's drafts cost.
  const bool model_may = drafter_ && share > 0 && std::ranges::all_of(step, may_draft);
  if (model_may && plan_.draft.fixed_width) return ask_model(step, share);

  Offer offer = look_up(step);
  if (model_may) {
    WidthChooser& chooser = choosers_.try_emplace(jobs, share).first->second;
    if (offer.gain <= chooser.gain()) return ask_model(step, (chooser_ = &chooser)->next());
  }
  std::vector<int> widths;
  for (const Draft& each : offer.drafts) widths.push_back(each.candidates());
  return offer.gain > 1 && make_room(step, widths) ? std::move(offer.drafts) : std::vector<Draft>(jobs);
}

bool Speculator::finds_match(Job& job) {
  const ScheduledRows alone{.job = &job, .rows = 1};
  return look_up({&alone, 1}).gain > 1;
}

// Costs are counted and not timed, so a lone reply takes the same steps in every run, and rounds alike on a GPU.
// Beside a prefill, a step is wide already and no graph.
Speculator::Offer Speculator::look_up(std::span<const ScheduledRows> step) {
  Offer offer{.drafts = std::vector<Draft>(step.size())};
  const DraftPlan& plan = plan_.draft;
  if (plan.width == 0 || (drafter_ && plan.fixed_width)) return offer;

  RowAuction auction{.plain_cost = 1 - plan.costs.each_row, .most_rows = plan_.limits.kv.step_rows};
  std::vector<Guess> guesses(step.size());
  std::vector<RowBid> bids;  // decode rows come first
  for (const ScheduledRows& scheduled : step) {
    const Job& job = Job::of(*scheduled.job);
    auction.most_rows -= scheduled.rows;
    auction.keeps_to_buckets &= !job.prefilling();
    if (job.prefilling()) continue;
    Guess& guess = guesses[bids.size()];
    if (may_draft(scheduled))
      guess = lookup_.guess(job, std::min({plan.width, kMaxDraftDepth - 1, most_candidates(job)}));
    const double row_cost = plan.costs.each_row + plan.costs.each_token_read * job.tokens_read();
    bids.push_back({.chances = guess.chances, .row_cost = row_cost});
    // What the pool cannot hold of a row's pages is fetched once for the whole draft.
    auction.plain_cost +=
        row_cost + plan.costs.each_token_fetched * std::max(0, job.tokens_read() - plan_.pool_tokens());
  }
  if (bids.empty()) return offer;
  auction.most_rows = std::min(auction.most_rows, plan.width);
  if (auction.keeps_to_buckets) auction.entry_cost = plan.costs.any_rows / static_cast<double>(bids.size());
  if (plan.fixed_width) {
    auction.entry_cost = 0;
    for (RowBid& bid : bids) bid.row_cost = 0;
  }

  const auto [widths, gain] = auction.run(bids);
  for (size_t i = 0; i < bids.size(); ++i)
    offer.drafts[i] = Draft::chain(Job::of(*step[i].job).tokens.back(), std::span(guesses[i].tokens).first(widths[i]));
  offer.gain = gain;
  return offer;
}

std::vector<Draft> Speculator::ask_model(std::span<const ScheduledRows> step, int width) {
  std::vector<Draft> drafts(step.size());
  std::vector<int> widths;
  std::vector<int> more_rows;
  for (const ScheduledRows& scheduled : step) {
    const Job& job = Job::of(*scheduled.job);
    int& own = widths.emplace_back(std::min(width, most_candidates(job)));
    if (job.computed + drafter_->reach(own) > plan_.limits.kv.context) own = 0;
    more_rows.push_back(own > 0 ? drafter_->reach(own) - 1 : 0);
  }
  if (!make_room(step, more_rows)) return drafts;
  for (size_t i = 0; i < step.size(); ++i) {
    if (widths[i] <= 0) continue;
    Job& job = Job::of(*step[i].job);
    const Stopwatch drafting;
    drafts[i] = drafter_->propose(job, widths[i]);
    job.reply.drafting_seconds += drafting.seconds();
  }
  return drafts;
}

bool Speculator::make_room(std::span<const ScheduledRows> step, std::span<const int> more_rows) {
  Room room;
  for (size_t i = 0; i < step.size(); ++i) {
    const auto& [job, rows] = step[i];
    room += runner_.allocator().room_needed(job->sequence, job->computed, job->computed + rows + more_rows[i]);
  }
  return cache_.make_room(room) == Vacancy::enough;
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
