#include "engine/planner.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/memory_size.h"
#include "engine/draft/draft_plan.h"
#include "engine/offload_plan.h"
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
constexpr int kLeastUsefulWindow = 4096;
constexpr int kOffloadPool = 4096;
constexpr int kOffloadStep = 2048;  // weights cross the bus once for each
constexpr size_t kUsualSavedStates = 8;
constexpr size_t kStatesPerSequence = 4;  // one turn of a conversation leaves up to three
constexpr size_t kMaxSavedStates = 256;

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

bool on_gpu(const ModelPart& part) { return part.device.kind == DeviceKind::cuda; }

// What the parts of a plan take of one device. The CPU's share includes what any device pages out.
MemoryUse use_of(const Plan& plan, const DeviceRoom& room) {
  MemoryUse use;
  for (const ModelPart& part : plan.parts) {
    if (name_of(part.device) == name_of(room.device)) use += part.memory;
  }
  use.host_bytes = room.device.kind == DeviceKind::cpu ? plan.memory.host_bytes : 0;
  return use;
}

class Planner {
 public:
  Planner(const Model& model, const Settings& settings, const Resources& resources, int cpu_layers,
          const Offload& offload = {})
      : model_(model),
        settings_(settings),
        resources_(resources),
        parts_(divide_layers(model, settings.split, resources.rooms, cpu_layers)),
        offload_(offload),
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
      if (fits_device(plan) && !(pool_wants_room && crowds_pool(plan))) break;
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

  bool fits_device(const Plan& plan) const { return overfull_room(plan) == nullptr; }
  bool fits(const Plan& plan) const { return fits_device(plan) && fits_host(plan); }
  bool fits_host(const Plan& plan) const {
    return host_kv_bytes(plan) <= resources_.host_kv_bytes &&
           host_kv_bytes(plan) + plan.memory.host_weights_bytes <= resources_.uncapped_host_bytes;
  }

  std::optional<int> largest_window(int limit) const {
    return largest_passing(kMinPool, limit, [&](int context) { return fits(for_window(context)); });
  }

  [[noreturn]] void refuse(const Plan& plan) const {
    const int context = plan.limits.kv.context;
    const DeviceRoom* room = overfull_room(plan);
    if (room == nullptr) {
      const size_t needed = host_kv_bytes(plan);
      fail("keys and values for {} tokens need {} of host memory and {} is allowed; {}, or {}", context,
           format_memory_size(needed), format_memory_size(resources_.host_kv_bytes), way_to_need_less(plan),
           needed <= resources_.uncapped_host_bytes ? "raise --host-memory" : "free some memory");
    }
    const MemoryUse use = use_of(plan, *room);
    const bool gpu = room->device.kind == DeviceKind::cuda;
    const std::string_view more = !gpu                                         ? "free some memory"
                                  : use.device_bytes() <= room->uncapped_bytes ? "raise --gpu-memory"
                                  : parts_.size() > 1                          ? "give it fewer layers"
                                                                               : "use --target-devices cuda:0,cpu";
    fail("a window of {} tokens needs {} of {} memory{}, {} of it for weights, and {} is available; {}, or {}", context,
         format_memory_size(use.device_bytes() + room->context_bytes), gpu ? "GPU" : "host",
         gpu && parts_.size() > 1 ? " on " + spelling_of(name_of(room->device)) : "",
         format_memory_size(use.weights_bytes), format_memory_size(room->bytes + room->context_bytes),
         way_to_need_less(plan), more);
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
    if (window) return fmt::format("use --max-ctx {}", *window);
    const bool one_gpu = plan.parts.size() == 1 && plan.device.kind == DeviceKind::cuda;
    return one_gpu ? "use --target-devices cuda:0,cpu or a smaller model" : "choose a smaller model";
  }

  // Longest first.
  std::vector<int> steps() const {
    std::vector<int> result = {
        settings_.step_tokens.value_or(std::ranges::all_of(parts_, on_gpu) ? kGpuStep : kCpuStep)};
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

  // Null if the plan fits them all, perhaps with room for its pool once more.
  const DeviceRoom* overfull_room(const Plan& plan, bool spare_pool = false) const {
    for (const DeviceRoom& room : resources_.rooms) {
      const MemoryUse use = use_of(plan, room);
      if (use.device_bytes() + (spare_pool ? use.pool_bytes : use.host_bytes) > room.bytes) return &room;
    }
    return nullptr;
  }

  static size_t host_kv_bytes(const Plan& plan) {
    size_t bytes = plan.memory.host_bytes;
    for (const ModelPart& part : plan.parts) bytes += on_gpu(part) ? 0 : part.memory.pool_bytes;
    return bytes;
  }

  // Whether scratch takes over a third of what the weights leave of some device.
  bool crowds_pool(const Plan& plan) const {
    return std::ranges::any_of(resources_.rooms, [&](const DeviceRoom& room) {
      const MemoryUse use = use_of(plan, room);
      return use.scratch_bytes > (room.bytes - std::min(room.bytes, use.weights_bytes)) / 3;
    });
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
                     .saved_states = model_.stateful() ? 1 : 0,
                     .moves_text = settings_.cache.recompute != Recompute::all && !model_.stateful(),
                     .accepts_drafts = draft_width_ > 0,
                     .offload = offload_});
  }

  Plan measured(const StepLimits& limits) const {
    Plan plan{.settings = settings_,
              .device = parts_.front().device,
              .parts = parts_,
              .limits = limits,
              .draft_width = draft_width_};
    for (ModelPart& part : plan.parts)
      plan.memory += part.memory = Runner::plan_memory(part.device, model_, part.layers, part.has_drafter, limits);
    return plan;
  }

  Plan with_saved_states(Plan plan, int states) const {
    plan.limits.saved_states = states;
    return measured(plan.limits);
  }

  // A quarter of the chunks' memory, or enough for a conversation on each sequence.
  int usual_saved_states(const Plan& plan) const {
    if (!model_.stateful()) return 0;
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
        return largest(settings_.pool.tokens > 0 ? settings_.pool.tokens : kMaxAutomaticPool,
                       [&](const Plan& plan) { return overfull_room(plan, true) == nullptr; });
      case PoolRequest::Kind::largest:
        break;
    }
    // On the CPU a pool is a second copy, so paging would save nothing.
    const int live = least_live(context);
    if (std::ranges::none_of(parts_, on_gpu) || fits_device(with_pool(context, live, step))) return live;
    return largest(live - 1, [&](const Plan& plan) { return fits_device(plan); });
  }

  const Model& model_;
  const Settings& settings_;
  const Resources& resources_;
  std::vector<ModelPart> parts_;
  Offload offload_;
  int sequences_;
  int draft_width_;
};

// The CPU is the slowest, so beside GPUs it gets the fewest layers that let them hold the rest.
Planner planner_for(const Model& model, const Settings& settings, const Resources& resources, int window) {
  const std::vector<DeviceName>& devices = settings.split.devices;
  const auto cpus = std::ranges::count(devices, DeviceKind::cpu, &DeviceName::kind);
  int layers = 1;
  for (;
       cpus > 0 && cpus < std::ssize(devices) && settings.split.shares.empty() && layers + 1 < std::ssize(model.layers);
       ++layers) {
    const Planner planner(model, settings, resources, layers);
    if (planner.fits_device(planner.for_window(window))) break;
  }
  return {model, settings, resources, layers};
}

// A modest pool and step, and a window whose index is small, leave the GPU to the weights. Of those as few as possible
// stay on the host.
std::optional<Plan> plan_offload(const Model& model, Settings settings, const Resources& resources, int window) {
  const PoolRequest::Kind asked = settings.pool.kind;
  if (asked == PoolRequest::Kind::largest || asked == PoolRequest::Kind::automatic)
    settings.pool = {PoolRequest::Kind::tokens, std::max(kOffloadPool, settings.budget.value_or(0))};
  const std::vector<Offload> ladder = offload_ladder(model, settings);
  const Planner smallest(model, settings, resources, 0, ladder.back());
  for (; !settings.context && window > kLeastUsefulWindow; window /= 2) {
    const Plan plan = smallest.for_window(window);
    if (smallest.fits_device(plan) && plan.memory.host_bytes <= resources.host_kv_bytes &&
        plan.memory.index_bytes <= resources.rooms.front().bytes / 16)
      break;
  }
  if (!settings.step_tokens)
    settings.step_tokens = std::min(kOffloadStep, smallest.for_window(window).limits.kv.step_rows);
  const auto enough = std::ranges::partition_point(ladder, [&](const Offload& offload) {
    const Planner planner(model, settings, resources, 0, offload);
    return !planner.fits_device(planner.for_window(window));
  });
  if (enough == ladder.end()) return {};
  const Planner planner(model, settings, resources, 0, *enough);
  const Plan plan = planner.for_window(window);
  return planner.fits(plan) ? std::optional(planner.with_room_to_spare(plan)) : std::nullopt;
}

// Experts on the host cost little, so they make room for the window. Streaming is so slow that the window gives way.
bool needs_offload(const Model& model, const Settings& settings, const Planner& planner, const Plan& wanted) {
  if (wanted.parts.size() > 1 || wanted.device.kind != DeviceKind::cuda) return false;
  if (settings.keeps_layers()) return true;
  return !planner.fits_device(wanted) &&
         (most_experts(model) > 0 ||
          !planner.fits_device(planner.for_window(std::min(wanted.limits.kv.context, kLeastUsefulWindow))));
}

Plan plan_target(const Model& model, const Settings& settings, const Resources& resources) {
  const int longest = std::min(model.trained_context, settings.live_tokens.value_or(kMaxLiveTokens));
  const Planner planner = planner_for(model, settings, resources, settings.context.value_or(longest));
  Plan plan = planner.for_window(settings.context.value_or(longest));
  if (needs_offload(model, settings, planner, plan)) {
    if (const auto offloaded = plan_offload(model, settings, resources, plan.limits.kv.context)) return *offloaded;
    if (settings.keeps_layers())
      fail(
          "the layers that are to stay on the GPU, or the others in host memory, do not fit; leave out --keep-first-k "
          "and --keep-last-k");
  }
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
    return plan_scorer(model.checkpoint.path(), settings, target.device, for_policy ? settings.sequences() : 0,
                       target.live_tokens());
  };
  const bool for_policy = settings.policy == Policy::drafter;
  const ScorerPlan most = scorer_for(alone, for_policy);
  size_t& room = resources.rooms.front().bytes;
  room -= std::min(room, most.memory.device_bytes());
  resources.host_kv_bytes -= std::min(resources.host_kv_bytes, most.memory.host_bytes);
  const Planner beside = planner_for(model, settings, resources, alone.limits.kv.context);
  const size_t freed =
      Stage::plan_memory(alone.device.kind, model, alone.parts.front().layers, alone.limits).weights_bytes;
  if (!for_policy && !alone.limits.offload.any() && most.memory.device_bytes() <= freed &&
      !beside.fits(beside.for_window(alone.limits.kv.context))) {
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

Plan make_plan(const Model& model, const Settings& settings, const Resources& resources) {
  if (settings.context && settings.live_tokens && settings.live_tokens < settings.context)
    fail("--live-tokens {} cannot hold one window; raise it to {} or lower --max-ctx", *settings.live_tokens,
         *settings.context);
  const bool scores = settings.policy == Policy::drafter || settings.may_compress();
  Plan plan = scores ? plan_with_scorer(model, settings, resources) : plan_target(model, settings, resources);
  check_budget(settings, plan);
  if (settings.keeps_layers() && (plan.parts.size() > 1 || plan.device.kind != DeviceKind::cuda))
    log_warning("--keep-first-k and --keep-last-k have no effect: layers are streamed only to a single GPU");
  return plan;
}

}  // namespace tidepool
