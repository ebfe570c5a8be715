#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace tidepool {

inline constexpr int kMinPool = 512;
inline constexpr int kGranule = 256;  // of pools and of context lengths that we choose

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

// Sizes the pool, the steps and the live tokens for a context length, once it is settled where the weights lie.
class ContextPlanner {
 public:
  ContextPlanner(const Model& model, const Settings& settings, const Resources& resources, int cpu_layers,
                 const Offload& offload = {});

  // The best plan for this context length or, if none fits, the smallest. Unless a pool was asked for, full attention
  // in shorter steps is better than paging in longer ones.
  Plan for_context(int context) const;

  // Spends what a plan leaves on running requests, up to a context for each, then on cached text and saved states.
  Plan with_room_to_spare(Plan plan) const;

  bool fits_device(const Plan& plan) const;
  bool fits(const Plan& plan) const;

  std::optional<int> longest_context(int limit) const;

  [[noreturn]] void refuse(const Plan& plan) const;

 private:
  Plan with_running_tokens(const Plan& plan, int contexts) const;
  Plan with_cached_tokens(const Plan& plan) const;
  bool fits_host(const Plan& plan) const;
  std::string way_to_need_less(const Plan& plan) const;
  std::vector<int> steps() const;
  std::optional<Plan> unpaged(int context, int shortest_step) const;
  const DeviceRoom* overfull_room(const Plan& plan, bool spare_pool = false) const;
  static size_t host_kv_bytes(const Plan& plan);
  bool crowds_pool(const Plan& plan) const;
  int least_live(int context) const;
  Plan with_pool(int context, int pool, int step, std::optional<int> live_tokens = {}) const;
  Plan measured(const StepLimits& limits) const;
  Plan with_saved_states(Plan plan, int states) const;
  Plan with_usual_states(const Plan& plan) const;
  int usual_saved_states(const Plan& plan) const;
  int choose_pool(int context, int step) const;

  const Model& model_;
  const Settings& settings_;
  const Resources& resources_;
  std::vector<ModelPart> parts_;
  Offload offload_;
  int sequences_;
  DraftPlan draft_;
};

}  // namespace tidepool
