#include "plan/context_planner.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/memory_size.h"
#include "model/runner.h"
#include "plan/draft_plan.h"
#include "plan/recall_plan.h"

namespace tidepool {
namespace {

constexpr int kQuickStep = 1024;  // shorter steps slow a GPU's prefill markedly
constexpr int kMinStep = 256;
constexpr int kUsualConversations = 4;
constexpr int64_t kMostLiveContexts = 64;
constexpr size_t kUsualSavedStates = 8;
constexpr size_t kStatesPerSequence = 4;  // one turn of a conversation leaves up to three
constexpr size_t kMaxSavedStates = 256;

int tokens_of(int64_t contexts, int context) {
  return static_cast<int>(std::min<int64_t>(kMaxLiveTokens, contexts * context));
}

bool on_gpu(const ModelPart& part) { return part.traits().own_memory; }

std::string way_to_share_with_cpu(const DeviceOptions& gpu) {
  return fmt::format("use --target-devices {},cpu", gpu.name.spelling());
}

// What the parts of a plan take of one device. The CPU's share includes what any device pages out.
MemoryUse use_of(const Plan& plan, const DeviceRoom& room) {
  MemoryUse use;
  for (const ModelPart& part : plan.parts) {
    if (part.device.name == room.device.name) use += part.memory;
  }
  use.host_bytes = room.traits().own_memory ? 0 : plan.memory.host_bytes;
  return use;
}

}  // namespace

ContextPlanner::ContextPlanner(const Model& model, const Settings& settings, const Resources& resources, int cpu_layers,
                               const Offload& offload)
    : model_(model),
      settings_(settings),
      resources_(resources),
      parts_(divide_layers(model, settings.split, resources.rooms, cpu_layers)),
      offload_(offload),
      sequences_(settings.sequences()),
      draft_(plan_drafting(model, settings.draft)) {}

Plan ContextPlanner::for_context(int context) const {
  if (const std::optional<Plan> plan = unpaged(context, kQuickStep)) return *plan;
  Plan plan;
  for (const int step : steps()) {
    plan = with_pool(context, choose_pool(context, step), step);
    const bool pool_wants_room = settings_.pool.kind != PoolRequest::Kind::tokens && plan.limits.kv.paged();
    if (fits_device(plan) && !(pool_wants_room && crowds_pool(plan))) break;
  }
  return fits(plan) ? plan : unpaged(context, kMinStep).value_or(plan);
}

Plan ContextPlanner::with_room_to_spare(Plan plan) const {
  const int contexts = std::max(sequences_, settings_.default_parallel);
  if (!settings_.live_tokens && contexts > 1) plan = with_cached_tokens(with_running_tokens(plan, contexts));
  int states = usual_saved_states(plan);
  while (states > 1 && !fits(with_saved_states(plan, states))) --states;
  return with_saved_states(plan, states);
}

Plan ContextPlanner::with_running_tokens(const Plan& plan, int contexts) const {
  const KvConfig& kv = plan.limits.kv;
  // Unless a size was asked for, a pool that holds a context holds them all.
  const PoolRequest::Kind asked = settings_.pool.kind;
  const bool grows = !kv.paged() && (asked == PoolRequest::Kind::largest || asked == PoolRequest::Kind::off);
  const auto with_live = [&](int live) {
    return with_pool(kv.context, grows ? live : choose_pool(kv.context, kv.step_rows), kv.step_rows, live);
  };
  const auto roomy = [&](int live) { return fits(with_usual_states(with_live(live))); };
  const int most = tokens_of(contexts, kv.context);
  const std::optional<int> live = roomy(most) ? most : largest_passing(kv.context, most, roomy);
  return live ? with_live(*live) : plan;
}

// These cost a device nothing. They stay within what may be pinned and, by default, half of the RAM that weights leave.
Plan ContextPlanner::with_cached_tokens(const Plan& plan) const {
  const KvConfig& kv = plan.limits.kv;
  if (!kv.paged()) return plan;
  size_t weights = plan.memory.host_weights_bytes;
  for (const ModelPart& part : plan.parts) weights += on_gpu(part) ? 0 : part.memory.weights_bytes;
  const auto with_live = [&](int live) {
    StepLimits limits = plan.limits;
    limits.kv.live_tokens = live;
    return measured(limits);
  };
  const auto roomy = [&](int live) {
    const Plan larger = with_usual_states(with_live(live));
    const size_t bytes = host_kv_bytes(larger);
    return fits(larger) && bytes + plan.memory.host_weights_bytes <= settings_.pinned_memory.value_or(SIZE_MAX) &&
           (settings_.host_memory || weights + 2 * bytes <= resources_.uncapped_host_bytes);
  };
  const std::optional<int> live = largest_passing(kv.live_tokens, tokens_of(kMostLiveContexts, kv.context), roomy);
  return live ? with_live(*live) : plan;
}

bool ContextPlanner::fits_device(const Plan& plan) const { return overfull_room(plan) == nullptr; }

bool ContextPlanner::fits(const Plan& plan) const { return fits_device(plan) && fits_host(plan); }

bool ContextPlanner::fits_host(const Plan& plan) const {
  return host_kv_bytes(plan) <= resources_.host_kv_bytes &&
         host_kv_bytes(plan) + plan.memory.host_weights_bytes <= resources_.uncapped_host_bytes;
}

std::optional<int> ContextPlanner::longest_context(int limit) const {
  return largest_passing(kMinPool, limit, [&](int context) { return fits(for_context(context)); });
}

void ContextPlanner::refuse(const Plan& plan) const {
  const int context = plan.limits.kv.context;
  const DeviceRoom* room = overfull_room(plan);
  if (room == nullptr) {
    const size_t needed = host_kv_bytes(plan);
    fail("keys and values for {} tokens need {} of host memory and {} is allowed; {}, or {}", context,
         format_memory_size(needed), format_memory_size(resources_.host_kv_bytes), way_to_need_less(plan),
         needed <= resources_.uncapped_host_bytes ? "raise --host-memory" : "free some memory");
  }
  const MemoryUse use = use_of(plan, *room);
  const bool gpu = room->traits().own_memory;
  const std::string more = !gpu                                         ? "free some memory"
                           : use.device_bytes() <= room->uncapped_bytes ? "raise --gpu-memory"
                           : parts_.size() > 1                          ? "give it fewer layers"
                                                                        : way_to_share_with_cpu(room->device);
  fail("a context length of {} tokens needs {} of {} memory{}, {} of it for weights, and {} is available; {}, or {}",
       context, format_memory_size(use.device_bytes() + room->context_bytes), gpu ? "GPU" : "host",
       gpu && parts_.size() > 1 ? " on " + room->device.name.spelling() : "", format_memory_size(use.weights_bytes),
       format_memory_size(room->bytes + room->context_bytes), way_to_need_less(plan), more);
}

// The mildest change that fits.
std::string ContextPlanner::way_to_need_less(const Plan& plan) const {
  const KvConfig& kv = plan.limits.kv;
  const auto step = largest_passing(kMinStep, kv.step_rows,
                                    [&](int rows) { return fits(with_pool(kv.context, plan.pool_tokens(), rows)); });
  if (step) return fmt::format("use --step-tokens {}", *step);
  const auto pool = largest_passing(kMinPool, plan.pool_tokens(),
                                    [&](int tokens) { return fits(with_pool(kv.context, tokens, kv.step_rows)); });
  if (pool) return fmt::format("use --kvflash {}", *pool);
  if (kv.live_tokens > kv.context) return "lower --live-tokens";
  const std::optional<int> context = longest_context(kv.context);
  if (!context && sequences_ > 1) return "lower --parallel";
  if (context) return fmt::format("use --max-ctx {}", *context);
  const bool one_gpu = plan.parts.size() == 1 && on_gpu(plan.parts.front());
  return one_gpu ? way_to_share_with_cpu(plan.device) + " or a smaller model" : "choose a smaller model";
}

// Longest first.
std::vector<int> ContextPlanner::steps() const {
  int best = std::numeric_limits<int>::max();
  for (const ModelPart& part : parts_) best = std::min(best, part.traits().prefill_rows);
  std::vector<int> result = {settings_.step_tokens.value_or(best)};
  while (!settings_.step_tokens && result.back() > kMinStep) result.push_back(result.back() / 2);
  return result;
}

std::optional<Plan> ContextPlanner::unpaged(int context, int shortest_step) const {
  if (settings_.pool.kind != PoolRequest::Kind::largest) return {};
  for (const int step : steps()) {
    Plan plan = with_pool(context, least_live(context), step);
    if (step >= shortest_step && fits(plan)) return plan;
  }
  return {};
}

// Null if the plan fits them all, perhaps with room for its pool once more.
const DeviceRoom* ContextPlanner::overfull_room(const Plan& plan, bool spare_pool) const {
  for (const DeviceRoom& room : resources_.rooms) {
    const MemoryUse use = use_of(plan, room);
    if (use.device_bytes() + (spare_pool ? use.pool_bytes : use.host_bytes) > room.bytes) return &room;
  }
  return nullptr;
}

size_t ContextPlanner::host_kv_bytes(const Plan& plan) {
  size_t bytes = plan.memory.host_bytes;
  for (const ModelPart& part : plan.parts) bytes += on_gpu(part) ? 0 : part.memory.pool_bytes;
  return bytes;
}

// Whether scratch takes over a third of what the weights leave of some device.
bool ContextPlanner::crowds_pool(const Plan& plan) const {
  return std::ranges::any_of(resources_.rooms, [&](const DeviceRoom& room) {
    const MemoryUse use = use_of(plan, room);
    return use.scratch_bytes > (room.bytes - std::min(room.bytes, use.weights_bytes)) / 3;
  });
}

int ContextPlanner::least_live(int context) const { return std::max(context, settings_.live_tokens.value_or(0)); }

Plan ContextPlanner::with_pool(int context, int pool, int step, std::optional<int> live_tokens) const {
  const int live = live_tokens.value_or(least_live(context));
  pool = std::min(pool, live);
  step = std::max(std::min(step, context), (sequences_ > 1 ? 2 * sequences_ : 1) + draft_.width);
  KvConfig kv{.context = context,
              .sequences = sequences_,
              .step_rows = step,
              .generated_rows = sequences_ + draft_.width,
              .pool_tokens = pool < live ? pool : 0,
              .pins = settings_.pin,
              .live_tokens = live,
              .running_tokens = std::min(live, tokens_of(sequences_, round_up(context, kChunkTokens))),
              .max_index_bytes = settings_.index_memory.value_or(SIZE_MAX),
              .prefill = plan_prefill(settings_, pool < live ? std::optional(pool) : std::nullopt)};
  plan_recall(model_, settings_, kv);
  return measured({.kv = kv,
                   .output_rows = std::min(std::max(settings_.output_rows, kv.generated_rows), step),
                   .saved_states = model_.stateful() ? 1 : 0,
                   .moves_text = settings_.cache.reuse.recompute != Recompute::all && !model_.stateful(),
                   .accepts_drafts = draft_.width > 0,
                   .offload = offload_});
}

Plan ContextPlanner::measured(const StepLimits& limits) const {
  Plan plan{.device = parts_.front().device, .parts = parts_, .limits = limits, .draft = draft_};
  for (ModelPart& part : plan.parts)
    plan.memory += part.memory = Runner::plan_memory(part.device, model_, part.layers, part.has_drafter, limits);
  return plan;
}

Plan ContextPlanner::with_saved_states(Plan plan, int states) const {
  plan.limits.saved_states = states;
  return measured(plan.limits);
}

Plan ContextPlanner::with_usual_states(const Plan& plan) const {
  return with_saved_states(plan, usual_saved_states(plan));
}

// A quarter of the chunks' memory, or enough for a conversation on each sequence, up to a cap.
int ContextPlanner::usual_saved_states(const Plan& plan) const {
  if (!model_.stateful()) return 0;
  const MemoryUse memory = with_saved_states(plan, 0).memory;
  const size_t least = std::max(kUsualSavedStates, kStatesPerSequence * sequences_);
  const size_t chunks = plan.limits.kv.paged() ? memory.host_bytes : memory.pool_bytes;
  return static_cast<int>(
      std::clamp(chunks / 4 / (memory.state_bytes / sequences_), std::min(least, kMaxSavedStates), kMaxSavedStates));
}

int ContextPlanner::choose_pool(int context, int step) const {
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
  // The index keeps room for several conversations of the dense length, which can then take turns in the pool.
  const int contexts = settings_.live_tokens ? 0 : std::min(sequences_, kUsualConversations);
  return largest(live - 1, [&](const Plan& plan) {
    const int pool = plan.pool_tokens();
    return fits_device(with_pool(context, pool, step, std::max(live, tokens_of(contexts, pool))));
  });
}

}  // namespace tidepool
