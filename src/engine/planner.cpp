#include "engine/planner.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/memory_size.h"
#include "engine/draft/draft_plan.h"
#include "model/runner.h"

namespace tidepool {
namespace {

constexpr int kMaxLiveTokens = 1 << 24;
constexpr int kGranule = 256;  // of pools and of windows that we choose
constexpr int kMinPool = 512;
constexpr int kMaxAutomaticPool = 16384;
constexpr int kGpuStep = 4096;  // long enough that streaming the history hides behind attending to it
constexpr int kCpuStep = 256;
constexpr int kQuickStep = 1024;  // shorter steps slow a GPU's prefill markedly
constexpr int kMinStep = 256;
constexpr size_t kUsualSavedStates = 8;
constexpr size_t kStatesPerSequence = 4;  // one turn of a conversation leaves up to three
constexpr size_t kMaxSavedStates = 256;
// Kernels and graphs load on first use, after free memory was measured.
constexpr size_t kLateDriverBytes = size_t{256} << 20;
constexpr size_t kTypicalContextBytes = size_t{640} << 20;

// The largest multiple of kGranule in [low, high] that passes, where all below a passing one pass too.
template <typename Test>
std::optional<int> largest_passing(int low, int high, const Test& passes) {
  std::optional<int> best;
  for (low = ceil_div(low, kGranule), high /= kGranule; low <= high;) {
    const int middle = (low + high) / 2;
    if (passes(middle * kGranule)) {
      best = middle * kGranule;
      low = middle + 1;
    } else {
      high = middle - 1;
    }
  }
  return best;
}

class Planner {
 public:
  Planner(const Model& model, const Settings& settings, const Resources& resources)
      : model_(model),
        settings_(settings),
        resources_(resources),
        sequences_(settings.sequences()),
        draft_width_(draft_width(model, settings.draft)) {}

  // The best plan for this window or, if none fits, the smallest. Unless a pool was asked for, full attention in
  // shorter steps is better than paging in longer ones.
  Plan for_window(int context) const {
    if (const std::optional<Plan> plan = unpaged(context, kQuickStep)) return *plan;
    Plan plan;
    for (const int step : steps()) {
      plan = with_pool(context, choose_pool(context, step), step);
      const bool pool_wants_room = settings_.pool.kind != PoolRequest::Kind::tokens && plan.limits.kv.paged();
      if (fits_device(plan) && !(pool_wants_room && plan.memory.scratch_bytes > room_beside_weights(plan) / 3)) break;
    }
    return fits(plan) ? plan : unpaged(context, kMinStep).value_or(plan);
  }

  // Spends what a plan leaves on live tokens, up to a window for each sequence, and then on saved states.
  Plan with_room_to_spare(Plan plan) const {
    const KvConfig kv = plan.limits.kv;
    const auto windows = static_cast<int64_t>(std::max(sequences_, settings_.default_parallel));
    const auto most = static_cast<int>(std::min<int64_t>(kMaxLiveTokens, windows * kv.context));
    // Unless a size was asked for, a pool that holds a window holds them all.
    const PoolRequest::Kind asked = settings_.pool.kind;
    const bool grows = !kv.paged() && (asked == PoolRequest::Kind::largest || asked == PoolRequest::Kind::off);
    const auto with_live = [&](int live) {
      return with_pool(kv.context, grows ? live : choose_pool(kv.context, kv.step_rows), kv.step_rows, live);
    };
    if (!settings_.live_tokens && most > kv.context) {
      const auto roomy = [&](int live) {
        return fits(with_saved_states(with_live(live), usual_saved_states(with_live(live))));
      };
      if (const auto live = roomy(most) ? most : largest_passing(kv.context, most, roomy)) plan = with_live(*live);
    }
    int states = usual_saved_states(plan);
    while (states > 1 && !fits(with_saved_states(plan, states))) --states;
    return with_saved_states(plan, states);
  }

  bool fits(const Plan& plan) const { return fits_device(plan) && host_kv_bytes(plan) <= resources_.host_kv_bytes; }

  std::optional<int> largest_window(int limit) const {
    return largest_passing(kMinPool, limit, [&](int context) { return fits(for_window(context)); });
  }

  [[noreturn]] void refuse(const Plan& plan) const {
    const int context = plan.limits.kv.context;
    if (fits_device(plan)) {
      const size_t needed = host_kv_bytes(plan);
      fail("keys and values for {} tokens need {} of host memory and {} is allowed; {}, or {}", context,
           format_memory_size(needed), format_memory_size(resources_.host_kv_bytes), way_to_need_less(plan),
           needed <= resources_.uncapped_host_bytes ? "raise --host-memory" : "free some memory");
    }
    const size_t needed = plan.memory.device_bytes();
    const std::string_view more = !on_gpu()                                    ? "free some memory"
                                  : needed <= resources_.uncapped_device_bytes ? "raise --gpu-memory"
                                                                               : "use --device cpu";
    fail("a window of {} tokens needs {} of {} memory, {} of it for weights, and {} is available; {}, or {}", context,
         format_memory_size(needed + resources_.context_bytes), on_gpu() ? "GPU" : "host",
         format_memory_size(plan.memory.weights_bytes),
         format_memory_size(resources_.device_bytes + resources_.context_bytes), way_to_need_less(plan), more);
  }

 private:
  // The mildest change that fits.
  std::string way_to_need_less(const Plan& plan) const {
    const KvConfig& kv = plan.limits.kv;
    const auto step = largest_passing(kMinStep, kv.step_rows,
                                      [&](int rows) { return fits(with_pool(kv.context, plan.pool_tokens(), rows)); });
    if (step) return fmt::format("use --step-tokens {}", *step);
    const auto pool = largest_passing(kMinPool, plan.pool_tokens(),
                                      [&](int tokens) { return fits(with_pool(kv.context, tokens, kv.step_rows)); });
    if (pool) return fmt::format("use --kvflash {}", *pool);
    if (kv.live_tokens > kv.context) return "lower --live-tokens";
    const std::optional<int> window = largest_window(kv.context);
    if (!window && sequences_ > 1) return "lower --parallel";
    return window ? fmt::format("use --max-ctx {}", *window) : "choose a smaller model";
  }

  // Longest first.
  std::vector<int> steps() const {
    std::vector<int> result = {settings_.step_tokens.value_or(on_gpu() ? kGpuStep : kCpuStep)};
    while (!settings_.step_tokens && result.back() > kMinStep) result.push_back(result.back() / 2);
    return result;
  }

  std::optional<Plan> unpaged(int context, int shortest_step) const {
    if (settings_.pool.kind != PoolRequest::Kind::largest) return {};
    for (const int step : steps()) {
      Plan plan = with_pool(context, least_live(context), step);
      if (step >= shortest_step && fits(plan)) return plan;
    }
    return {};
  }

  bool on_gpu() const { return resources_.device.kind == DeviceKind::cuda; }

  bool fits_device(const Plan& plan) const {
    return plan.memory.device_bytes() + (on_gpu() ? 0 : plan.memory.host_bytes) <= resources_.device_bytes;
  }

  size_t host_kv_bytes(const Plan& plan) const {
    return plan.memory.host_bytes + (on_gpu() ? 0 : plan.memory.pool_bytes);
  }

  size_t room_beside_weights(const Plan& plan) const {
    return resources_.device_bytes - std::min(resources_.device_bytes, plan.memory.weights_bytes);
  }

  int least_live(int context) const { return std::max(context, settings_.live_tokens.value_or(0)); }

  Plan with_pool(int context, int pool, int step, std::optional<int> live_tokens = {}) const {
    const int live = live_tokens.value_or(least_live(context));
    pool = std::min(pool, live);
    step = std::max(std::min(step, context), (sequences_ > 1 ? 2 * sequences_ : 1) + draft_width_);
    const KvConfig kv{.context = context,
                      .sequences = sequences_,
                      .step_rows = step,
                      .generated_rows = sequences_ + draft_width_,
                      .pool_tokens = pool < live ? pool : 0,
                      .recall = make_recall(settings_, pool < live ? pool : kMaxLiveTokens, context),
                      .pins = settings_.pin,
                      .live_tokens = live,
                      .ranker = ranker_of(settings_.policy),
                      .max_index_bytes = settings_.index_memory.value_or(SIZE_MAX),
                      .drafts_by_index = settings_.draft.source == DraftSettings::kSelf,
                      .prefill = make_prefill(settings_, pool < live ? std::optional(pool) : std::nullopt)};
    return measured({.kv = kv,
                     .output_rows = std::min(std::max(settings_.output_rows, kv.generated_rows), step),
                     .saved_states = model_.recurrent() ? 1 : 0,
                     .moves_text = settings_.cache.recompute != Recompute::all && !model_.recurrent(),
                     .accepts_drafts = draft_width_ > 0});
  }

  Plan measured(const StepLimits& limits) const {
    return {settings_, resources_.device, limits, Runner::plan_memory(resources_.device, model_, limits),
            {},        draft_width_};
  }

  Plan with_saved_states(Plan plan, int states) const {
    plan.limits.saved_states = states;
    return measured(plan.limits);
  }

  // A quarter of the chunks' memory, or enough for a conversation on each sequence.
  int usual_saved_states(const Plan& plan) const {
    if (!model_.recurrent()) return 0;
    const MemoryUse memory = with_saved_states(plan, 0).memory;
    const size_t least = std::max(kUsualSavedStates, kStatesPerSequence * sequences_);
    const size_t chunks = plan.limits.kv.paged() ? memory.host_bytes : memory.pool_bytes;
    return static_cast<int>(
        std::clamp(chunks / 4 / (memory.state_bytes / sequences_), std::min(least, kMaxSavedStates), kMaxSavedStates));
  }

  int choose_pool(int context, int step) const {
    const auto largest = [&](int limit, const auto& passes) {
      return largest_passing(kMinPool, limit, [&](int pool) { return passes(with_pool(context, pool, step)); })
          .value_or(kMinPool);
    };
    switch (settings_.pool.kind) {
      case PoolRequest::Kind::off:
        return least_live(context);
      case PoolRequest::Kind::tokens:
        return std::max(kMinPool, round_up(settings_.pool.tokens, kGranule));
      case PoolRequest::Kind::automatic:
        return largest(kMaxAutomaticPool, [&](const Plan& plan) {
          return plan.memory.device_bytes() + plan.memory.pool_bytes <= resources_.device_bytes;
        });
      case PoolRequest::Kind::largest:
        break;
    }
    // On the CPU a pool is a second copy, so paging would save nothing.
    const int live = least_live(context);
    if (!on_gpu() || fits_device(with_pool(context, live, step))) return live;
    return largest(live - 1, [&](const Plan& plan) { return fits_device(plan); });
  }

  const Model& model_;
  const Settings& settings_;
  const Resources& resources_;
  int sequences_;
  int draft_width_;
};

Plan plan_target(const Model& model, const Settings& settings, const Resources& resources) {
  const Planner planner(model, settings, resources);
  const int longest = std::min(model.trained_context, settings.live_tokens.value_or(kMaxLiveTokens));
  Plan plan = planner.for_window(settings.context.value_or(longest));
  if (!planner.fits(plan)) {
    if (settings.context) planner.refuse(plan);
    plan = planner.for_window(planner.largest_window(longest).value_or(kMinPool));
    if (!planner.fits(plan)) planner.refuse(plan);
  }
  return planner.with_room_to_spare(plan);
}

// The scorer's memory is set aside first, for the most text that the target could hold. If that costs some of the
// window and only compression needs the scorer, the two take turns.
Plan plan_with_scorer(const Model& model, const Settings& settings, Resources resources) {
  Plan alone = plan_target(model, settings, resources);
  const auto scorer_for = [&](const Plan& target, bool for_policy) {
    return plan_scorer(model.checkpoint.path(), settings, resources.device, for_policy ? settings.sequences() : 0,
                       target.live_tokens());
  };
  const bool for_policy = settings.policy == Policy::drafter;
  const ScorerPlan most = scorer_for(alone, for_policy);
  resources.device_bytes -= std::min(resources.device_bytes, most.memory.device_bytes());
  resources.host_kv_bytes -= std::min(resources.host_kv_bytes, most.memory.host_bytes);
  const Planner beside(model, settings, resources);
  const size_t freed = Stage::plan_memory(resources.device.kind, model, all_layers(model), alone.limits).weights_bytes;
  if (!for_policy && most.memory.device_bytes() <= freed && !beside.fits(beside.for_window(alone.limits.kv.context))) {
    alone.scorer.emplace(most).parks_target = true;
    return alone;
  }
  Plan plan = plan_target(model, settings, resources);
  const bool scored = for_policy && plan.limits.kv.scored();
  if (!scored && !settings.may_compress()) return plan;
  const MemoryUse& memory = plan.scorer.emplace(scorer_for(plan, scored)).memory;
  plan.memory.weights_bytes += memory.weights_bytes;
  plan.memory.scratch_bytes += memory.device_bytes() - memory.weights_bytes;
  plan.memory.host_bytes += memory.host_bytes;
  return plan;
}

void check_budget(const Settings& settings, const Plan& plan) {
  if (!settings.budget) return;
  if (*settings.budget < kMinBudget)
    fail("--kvflash-budget {} leaves no room for recall; use at least {}", *settings.budget, kMinBudget);
  if (plan.limits.kv.paged() && *settings.budget > plan.pool_tokens()) {
    fail("--kvflash-budget {0} is more than the pool holds; use --kvflash-budget {1} or --kvflash {0}",
         *settings.budget, plan.pool_tokens());
  }
}

}  // namespace

Recall Plan::recall_with_budget(int budget) const {
  Settings changed = settings;
  changed.budget = budget;
  return make_recall(changed, limits.kv.paged() ? pool_tokens() : kMaxLiveTokens, limits.kv.context);
}

Recall Plan::drafting_recall() const {
  Settings changed = settings;
  changed.policy = Policy::head;
  return make_recall(changed, limits.kv.paged() ? pool_tokens() : kMaxAutomaticPool, limits.kv.context);
}

Resources find_resources(const Settings& settings) {
  const bool any_gpu = settings.device != DeviceKind::cpu && gpu_count() > 0;
  const size_t host = available_host_memory();
  Resources resources{.device = {.kind = settings.device.value_or(any_gpu ? DeviceKind::cuda : DeviceKind::cpu),
                                 .ordinal = settings.gpu_ordinal,
                                 .threads = settings.threads},
                      .device_bytes = host,
                      .host_kv_bytes = std::min(host, settings.host_memory.value_or(host / 2))};
  if (settings.pinned_memory) resources.device.max_pinned_bytes = *settings.pinned_memory;
  resources.uncapped_host_bytes = host;
  if (resources.device.kind == DeviceKind::cpu) {
    if (settings.gpu_memory && !settings.device)
      log_warning("there is no GPU, so --gpu-memory does not apply; inspect --device cuda:0 plans for one");
    return resources;
  }

  const bool imagined = settings.gpu_memory && !any_gpu;
  const GpuMemory gpu = imagined ? GpuMemory{SIZE_MAX / 2, kTypicalContextBytes} : gpu_memory(settings.gpu_ordinal);
  resources.uncapped_device_bytes = gpu.free_bytes - std::min(gpu.free_bytes, kLateDriverBytes);
  const size_t whole =
      std::min(resources.uncapped_device_bytes + gpu.context_bytes, settings.gpu_memory.value_or(SIZE_MAX));
  resources.context_bytes = std::min(whole, gpu.context_bytes);
  resources.device_bytes = whole - resources.context_bytes;
  return resources;
}

Plan make_plan(const Model& model, const Settings& settings, const Resources& resources) {
  if (settings.context && settings.live_tokens && settings.live_tokens < settings.context)
    fail("--live-tokens {} cannot hold one window; raise it to {} or lower --max-ctx", *settings.live_tokens,
         *settings.context);
  const bool scores = settings.policy == Policy::drafter || settings.may_compress();
  Plan plan = scores ? plan_with_scorer(model, settings, resources) : plan_target(model, settings, resources);
  check_budget(settings, plan);
  return plan;
}

}  // namespace tidepool
