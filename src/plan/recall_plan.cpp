#include "plan/recall_plan.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"

namespace tidepool {
namespace {

constexpr int kMinDefaultBudget = 2048;
constexpr int kMaxDefaultBudget = 8192;
// An unbiased draw would have a noise_scale of one and no cap, but then the index's errors on rarely drawn pages would
// dominate. The cap takes weight from older text, so it rises as a larger sample evens those errors out.
constexpr float kNoiseScale = 0.75F;
constexpr float kLowestCap = 8;  // on the pages that a drawn one stands for
constexpr float kCapPerRankedPage = 1.0F / 3;
constexpr int kUnpagedExactTokens = 4096;
constexpr int kSparseRecentChunks = 4;

}  // namespace

Recall make_recall(const Settings& settings, int pool, int context) {
  pool = std::min(pool / settings.parallel.value_or(1), context);
  // A choice that seldom changes may fill the pool. One that changes with every token leaves half of it as a cache,
  // unless the pool is so small that its misses cost less than the answers that a halved budget would lose.
  const bool lru = settings.policy == Policy::lru;
  const bool steady = lru || scores_chunks(settings.policy);
  const int fallback = steady ? pool : std::min(pool, std::clamp(pool / 2, kMinDefaultBudget, kMaxDefaultBudget));
  const int pages = ceil_div(std::max(settings.budget.value_or(fallback), kMinBudget), kPageTokens);
  // Under a small budget, fixed ends of the usual size would crowd out the ranked pages, which hold the answers.
  const int first = steady ? kChunkPages : std::clamp(pages / 32, 1, kChunkPages);
  const int recent = lru ? pages - first : std::max(Recall::kMinRecentPages, pages / 8);
  const int ranked = pages - first - recent;
  return {.dense = settings.policy == Policy::exact ? context : std::min(settings.dense.value_or(pool), context),
          .recent_pages = recent,
          .ranked_pages = ranked,
          .first_pages = first,
          .noise_scale = steady ? 0 : kNoiseScale,
          .max_log_weight = std::log(std::max(kLowestCap, kCapPerRankedPage * static_cast<float>(ranked)))};
}

PrefillConfig make_prefill(const Settings& settings, std::optional<int> pool) {
  const PrefillSettings& asked = settings.prefill;
  if (asked.mode == Prefill::exact) return {};
  const int share = pool ? *pool / settings.parallel.value_or(1) : settings.dense.value_or(kUnpagedExactTokens);
  const int exact_tokens = settings.dense.value_or(share);
  const int window_chunks = std::max(kSparseRecentChunks, std::max(exact_tokens, share) / kChunkTokens);
  return {asked.mode,
          exact_tokens,
          {asked.mode == Prefill::window ? window_chunks : kSparseRecentChunks, asked.alpha, asked.density}};
}

}  // namespace tidepool
