#include "plan/recall_plan.h"

#include <algorithm>

namespace tidepool {
namespace {

constexpr int kUnpagedExactTokens = 4096;
constexpr int kSparseRecentChunks = 4;

RecallRequest request_for(const Settings& settings, const KvConfig& kv, int pool_if_unpaged) {
  const int pool = kv.paged() ? kv.pool_tokens : pool_if_unpaged;
  return {
      .context = kv.context, .pool = std::min(pool, kv.context), .budget = settings.budget, .dense = settings.dense};
}

bool sees_whole_context(const Layer& layer) {
  const auto* attention = std::get_if<AttentionMixer>(&layer.mixer);
  return attention != nullptr && attention->shape.window == 0;
}

}  // namespace

void plan_recall(const Model& model, const Settings& settings, KvConfig& kv) {
  RecallRequest request = request_for(settings, kv, kMaxLiveTokens);
  request.may_grow = std::ranges::any_of(model.layers, sees_whole_context);
  RecallPolicy::of(settings.policy).configure(request, kv);
  if (settings.draft.source == DraftSettings::kSelf) kv.ranking = Ranking::index;
}

Recall plan_self_drafting(const Settings& settings, const KvConfig& kv) {
  return RecallPolicy::of(Policy::head).divide_budget(request_for(settings, kv, kMaxAutomaticPool));
}

PrefillConfig plan_prefill(const Settings& settings, std::optional<int> pool) {
  const PrefillSettings& asked = settings.prefill;
  if (asked.mode == Prefill::exact) return {};
  const int exact_tokens = settings.dense.value_or(pool.value_or(kUnpagedExactTokens));
  const int window_chunks = std::max(kSparseRecentChunks, std::max(exact_tokens, pool.value_or(0)) / kChunkTokens);
  return {.mode = asked.mode,
          .exact_tokens = exact_tokens,
          .sparsity = {.recent_chunks = asked.mode == Prefill::window ? window_chunks : kSparseRecentChunks,
                       .alpha = asked.alpha,
                       .density = asked.density}};
}

}  // namespace tidepool
