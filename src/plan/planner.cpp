#include "plan/planner.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "model/precision.h"
#include "model/runner.h"
#include "plan/context_planner.h"
#include "plan/offload_plan.h"
#include "plan/recall_plan.h"
#include "plan/step_cost.h"

namespace tidepool {
namespace {

constexpr int kLeastUsefulContext = 4096;
constexpr int kLeastOffloadPool = 4096;
constexpr int kOffloadStep = 2048;  // weights cross the bus once for each

bool on_one_gpu(const Plan& plan) { return plan.parts.size() == 1 && plan.parts.front().traits().own_memory; }

// The CPU is the slowest, so beside GPUs it gets the fewest layers that let them hold the rest.
ContextPlanner planner_for(const Model& model, const Settings& settings, const Resources& resources, int context) {
  const std::vector<DeviceName>& devices = settings.split.devices;
  const auto cpus = std::ranges::count(devices, DeviceName());
  int layers = 1;
  for (;
       cpus > 0 && cpus < std::ssize(devices) && settings.split.shares.empty() && layers + 1 < std::ssize(model.layers);
       ++layers) {
    const ContextPlanner planner(model, settings, resources, layers);
    if (planner.fits_device(planner.for_context(context))) break;
  }
  return {model, settings, resources, layers};
}

// The pool sets the dense length and the budget, which keep the answers. That is worth a 32nd of the card, though it
// leaves more weights on the host. `most` is an offload that leaves all of them there.
int offload_pool(const Model& model, Settings settings, const Resources& resources, int context, const Offload& most) {
  const PoolRequest asked = settings.pool;
  const int cap = asked.kind == PoolRequest::Kind::largest ? context
                  : asked.tokens > 0                       ? asked.tokens
                                                           : kMaxAutomaticPool;
  const auto is_modest = [&](int pool) {
    settings.pool = {PoolRequest::Kind::tokens, pool};
    const ContextPlanner planner(model, settings, resources, 0, most);
    const Plan plan = planner.for_context(context);
    return planner.fits_device(plan) && plan.memory.pool_bytes <= resources.rooms.front().bytes / 32;
  };
  const int pool = largest_passing(kLeastOffloadPool, cap, is_modest).value_or(kLeastOffloadPool);
  return std::max(pool, settings.budget.value_or(0));
}

// A modest pool and step, and a context that takes little room, leave the GPU to the weights. Of those as few as
// possible stay on the host.
std::optional<Plan> plan_offload(const Model& model, Settings settings, const Resources& resources, int context) {
  const PoolRequest::Kind asked = settings.pool.kind;
  const std::vector<Offload> ladder = offload_ladder(model, settings);
  if (asked == PoolRequest::Kind::largest || asked == PoolRequest::Kind::automatic)
    settings.pool = {PoolRequest::Kind::tokens, offload_pool(model, settings, resources, context, ladder.back())};
  const ContextPlanner smallest(model, settings, resources, 0, ladder.back());
  const auto streams_least = [&](const Offload& offload) { return offload.streamed == ladder.front().streamed; };
  const ContextPlanner unstreamed(model, settings, resources, 0,
                                  *std::prev(std::ranges::partition_point(ladder, streams_least)));
  const auto is_modest = [&](const Plan& plan) {
    // Without paging, all keys and values take the place of layers.
    const bool displaces =
        asked == PoolRequest::Kind::off && !unstreamed.fits_device(unstreamed.for_context(plan.limits.kv.context));
    return smallest.fits_device(plan) && plan.memory.host_bytes <= resources.host_kv_bytes &&
           plan.memory.index_bytes + (displaces ? plan.memory.pool_bytes : 0) <= resources.rooms.front().bytes / 16;
  };
  while (!settings.context && context > kLeastUsefulContext && !is_modest(smallest.for_context(context))) context /= 2;
  if (!settings.step_tokens)
    settings.step_tokens = std::min(kOffloadStep, smallest.for_context(context).limits.kv.step_rows);
  const auto enough = std::ranges::partition_point(ladder, [&](const Offload& offload) {
    const ContextPlanner planner(model, settings, resources, 0, offload);
    return !planner.fits_device(planner.for_context(context));
  });
  if (enough == ladder.end()) return {};
  const ContextPlanner planner(model, settings, resources, 0, *enough);
  const Plan plan = planner.for_context(context);
  return planner.fits(plan) ? std::optional(planner.with_room_to_spare(plan)) : std::nullopt;
}

// Experts on the host cost little, so they make room for the context. Streaming is so slow that the context gives way.
bool needs_offload(const Model& model, const Settings& settings, const ContextPlanner& planner, const Plan& wanted) {
  if (!on_one_gpu(wanted)) return false;
  if (settings.keeps_layers()) return true;
  return !planner.fits_device(wanted) &&
         (most_experts(model) > 0 ||
          !planner.fits_device(planner.for_context(std::min(wanted.limits.kv.context, kLeastUsefulContext))));
}

Plan plan_target(const Model& model, const Settings& settings, const Resources& resources) {
  const int longest = std::min(model.trained_context, settings.live_tokens.value_or(kMaxLiveTokens));
  const ContextPlanner planner = planner_for(model, settings, resources, settings.context.value_or(longest));
  Plan plan = planner.for_context(settings.context.value_or(longest));
  if (needs_offload(model, settings, planner, plan)) {
    if (const auto offloaded = plan_offload(model, settings, resources, plan.limits.kv.context)) return *offloaded;
    if (settings.keeps_layers())
      fail(
          "the layers that are to stay on the GPU, or the others in host memory, do not fit; leave out --keep-first-k "
          "and --keep-last-k");
  }
  if (!planner.fits(plan)) {
    if (settings.context) planner.refuse(plan);
    plan = planner.for_context(planner.longest_context(longest).value_or(kMinPool));
    if (!planner.fits(plan)) planner.refuse(plan);
  }
  return planner.with_room_to_spare(plan);
}

// The scorer's memory is reserved first, for the most text that the target could hold. If that costs some of the
// context and only compression needs the scorer, the two take turns.
Plan plan_with_scorer(const Model& model, const Settings& settings, Resources resources) {
  Plan alone = plan_target(model, settings, resources);
  const auto scorer_for = [&](const Plan& target, bool for_policy) {
    return plan_scorer(model.checkpoint.path(), settings, target.device, for_policy ? settings.sequences() : 0,
                       target.running_tokens());
  };
  const bool for_policy = settings.policy_needs_scorer();
  const ScorerPlan most = scorer_for(alone, for_policy);
  size_t& room = resources.rooms.front().bytes;
  room -= std::min(room, most.memory.device_bytes());
  resources.host_kv_bytes -= std::min(resources.host_kv_bytes, most.memory.host_bytes);
  const ContextPlanner beside = planner_for(model, settings, resources, alone.limits.kv.context);
  Footprint first_part;
  Stage::plan(alone.device.backend(), model, alone.parts.front().layers, alone.limits, first_part);
  const size_t freed = first_part.memory.weights_bytes;
  if (!for_policy && !alone.limits.offload.any() && most.memory.device_bytes() <= freed &&
      !beside.fits(beside.for_context(alone.limits.kv.context))) {
    alone.scorer.emplace(most).parks_target = true;
    return alone;
  }
  Plan plan = plan_target(model, settings, resources);
  const bool scored = plan.limits.kv.ranking == Ranking::caller;
  if (!scored && !settings.may_compress()) return plan;
  const MemoryUse& memory = plan.scorer.emplace(scorer_for(plan, scored)).memory;
  plan.memory.weights_bytes += memory.weights_bytes;
  plan.memory.scratch_bytes += memory.device_bytes() - memory.weights_bytes;
  plan.memory.host_bytes += memory.host_bytes;
  return plan;
}

Plan plan_memory(const Model& model, const Settings& settings, const Resources& resources) {
  const bool scores = settings.policy_needs_scorer() || settings.may_compress();
  return scores ? plan_with_scorer(model, settings, resources) : plan_target(model, settings, resources);
}

// Drafts that nobody asked for may take a third of the dense length, and none of the context length or the budget. Nor
// may they be what makes a cache page, which takes host memory for the whole context.
bool keep_what_matters(const KvConfig& plain, KvConfig& drafting) {
  if (drafting.context != plain.context || drafting.paged() != plain.paged()) return false;
  if (3 * drafting.recall.dense < 2 * plain.recall.dense) return false;
  if (drafting.budget() >= plain.budget()) return true;
  if (plain.budget() > drafting.recall.dense) return false;  // its lists of pages would not fit
  const int dense = std::exchange(drafting.recall, plain.recall).dense;
  drafting.recall.dense = dense;
  return true;
}

Plan plan_with_affordable_drafts(const Model& model, const Settings& settings, const Resources& resources) {
  constexpr int kLeastWidth = 7;
  Settings tried = settings;
  tried.draft.source = DraftSettings::kOff;
  Plan plain = plan_memory(model, tried, resources);
  tried.draft.source = DraftSettings::kAutomatic;
  for (int width = plan_drafting(model, settings.draft).width;; width /= 2) {
    tried.draft.chain_tokens = width;
    try {
      if (Plan plan = plan_memory(model, tried, resources); keep_what_matters(plain.limits.kv, plan.limits.kv))
        return plan;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): they do not fit
    }
    if (width <= kLeastWidth) return plain;
  }
}

// The host costs each step some tens of microseconds, which only short steps notice. A new request waits for a whole
// run of them.
int steps_ahead(const Plan& plan) {
  constexpr size_t kRunBytes = size_t{12} << 30;
  constexpr size_t kMostSteps = 7;
  const bool drafts_by_model =
      plan.draft.source == DraftPlan::Source::model || plan.draft.source == DraftPlan::Source::self;
  if (plan.parts.size() > 1 || !plan.parts.front().traits().asynchronous || drafts_by_model ||
      plan.limits.offload.any())
    return 0;
  return static_cast<int>(std::min(kRunBytes / plan.memory.weights_bytes, kMostSteps));
}

// What takes no memory, and so has no part in the search for a plan that fits.
void resolve_behaviour(const Settings& settings, Plan& plan) {
  constexpr size_t kDefaultFolderBytes = size_t{16} << 30;
  const KvConfig& kv = plan.limits.kv;
  plan.format = settings.format;
  plan.policy = settings.policy;
  if (kv.ranking == Ranking::summaries || kv.ranking == Ranking::caller) plan.rescore_tokens = settings.rescore_tokens;
  plan.reuse = settings.cache.reuse;
  if (!plan.limits.moves_text) plan.reuse.recompute = Recompute::all;
  if (const auto& folder = settings.cache.folder)
    plan.disk = {.folder = *folder, .budget_bytes = settings.cache.folder_bytes.value_or(kDefaultFolderBytes)};
  if (plan.draft.source == DraftPlan::Source::self) plan.draft.recall = plan_self_drafting(settings, kv);
  plan.compression = settings.compression;
  plan.steps_ahead = steps_ahead(plan);
}

}  // namespace

Plan make_plan(const Model& model, const Settings& settings, Resources resources) {
  if (settings.context && settings.live_tokens && settings.live_tokens < settings.context)
    fail("--live-tokens {} cannot hold one whole context; raise it to {} or lower --max-ctx", *settings.live_tokens,
         *settings.context);
  if (settings.budget && *settings.budget < kMinBudget)
    fail("--kvflash-budget {} leaves no room for recall; use at least {}", *settings.budget, kMinBudget);
  for (DeviceRoom& room : resources.rooms) room.device.precision = settings.precision.value_or(usual_precision(model));
  Plan plan = settings.draft.source == DraftSettings::kAutomatic
                  ? plan_with_affordable_drafts(model, settings, resources)
                  : plan_memory(model, settings, resources);
  resolve_behaviour(settings, plan);
  plan.draft.costs = draft_costs(model, plan);
  if (settings.keeps_layers() && !on_one_gpu(plan))
    log_warning("--keep-first-k and --keep-last-k have no effect: layers are streamed only to a single GPU");
  return plan;
}

}  // namespace tidepool
