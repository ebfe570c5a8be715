#include "kv/recall/policy.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace tidepool {
namespace {

constexpr int kMinDefaultBudget = 2048;
constexpr int kMaxDefaultBudget = 8192;
constexpr int kContextPerBudget = 8;  // answers are lost by the budget's share of the context
// An unbiased draw would have a noise scale of one and no cap, but then the index's errors on rarely drawn pages would
// dominate. The cap takes weight from older text, so it rises as a larger sample evens those errors out.
constexpr float kNoiseScale = 0.75F;
constexpr float kLowestCap = 8;  // on the pages that a drawn one stands for
constexpr float kCapPerRankedPage = 1.0F / 3;

int dense_length(const RecallRequest& request) {
  return std::min(request.dense.value_or(request.pool), request.context);
}

int budget_pages(const RecallRequest& request, int by_default) {
  return ceil_div(std::max(request.budget.value_or(by_default), kMinBudget), kPageTokens);
}

Recall with_ranked_middle(const RecallRequest& request, int pages, int first) {
  const int recent = std::max(Recall::kMinRecentPages, pages / 8);
  return {.dense = dense_length(request),
          .recent_pages = recent,
          .ranked_pages = pages - first - recent,
          .first_pages = first};
}

// A choice that changes with every token leaves half of the pool as a cache, unless the pool is so small that its
// misses cost less than the answers that a halved budget would lose.
Recall choose_for_each_token(const RecallRequest& request) {
  const int half = std::clamp(request.pool / 2, kMinDefaultBudget, kMaxDefaultBudget);
  const int pages = budget_pages(request, std::min(request.pool, half));
  // Under a small budget, fixed ends of the usual size would crowd out the ranked pages, which hold the answers.
  Recall recall = with_ranked_middle(request, pages, std::clamp(pages / 32, 1, kChunkPages));
  recall.noise_scale = kNoiseScale;
  recall.max_log_weight = std::log(std::max(kLowestCap, kCapPerRankedPage * static_cast<float>(recall.ranked_pages)));
  if (!request.budget && request.may_grow) recall.context_per_budget = kContextPerBudget;
  return recall;
}

// A choice that seldom changes may fill the pool.
Recall choose_now_and_then(const RecallRequest& request) {
  return with_ranked_middle(request, budget_pages(request, request.pool), kChunkPages);
}

Recall keep_newest(const RecallRequest& request) {
  return {.dense = dense_length(request), .recent_pages = budget_pages(request, request.pool) - kChunkPages};
}

Recall keep_all(const RecallRequest& request) {
  Recall recall = choose_for_each_token(request);
  recall.dense = request.context;
  return recall;
}

// In the order of the enumerators.
constexpr std::array kPolicies = {
    RecallPolicy{.ranking = Ranking::index, .divide_budget = choose_for_each_token},
    RecallPolicy{.ranking = Ranking::none, .divide_budget = keep_newest},
    RecallPolicy{.ranking = Ranking::none, .divide_budget = keep_all},
    RecallPolicy{.ranking = Ranking::summaries, .divide_budget = choose_now_and_then},
    RecallPolicy{.ranking = Ranking::caller, .divide_budget = choose_now_and_then},
};

}  // namespace

const RecallPolicy& RecallPolicy::of(Policy policy) { return kPolicies.at(static_cast<size_t>(policy)); }

void RecallPolicy::configure(const RecallRequest& request, KvConfig& config) const {
  config.recall = divide_budget(request);
  config.ranking = config.partial() ? ranking : Ranking::none;
}

}  // namespace tidepool
