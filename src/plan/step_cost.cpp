#include "plan/step_cost.h"

#include <algorithm>

#include "plan/offload_plan.h"

namespace tidepool {
namespace {

// How much quicker a step reads a GPU's memory than the bus. Quick cards sit on quick buses, so it varies little.
// A pool on the CPU saves nothing and only stands in for a GPU's, so it is scheduled alike.
constexpr double kMemoryOverBus = 32;

// Layers that are streamed, or that the CPU computes beside a GPU, go at about the speed of the bus.
int slow_layers(const Plan& plan) {
  int layers = plan.limits.offload.streamed;
  for (const ModelPart& part : plan.parts)
    layers += plan.parts.size() > 1 && !part.traits().own_memory ? part.layers.end - part.layers.first : 0;
  return layers;
}

}  // namespace

int step_cost_in_tokens(const Model& model, const Plan& plan) {
  const double slow_share = slow_layers(plan) / static_cast<double>(model.layers.size());
  const double bus_bytes =
      static_cast<double>(weight_bytes_per_step(model)) * (slow_share + (1 - slow_share) / kMemoryOverBus);
  const double pools = bus_bytes / static_cast<double>(plan.memory.pool_bytes);
  return static_cast<int>(std::min<double>(pools * plan.pool_tokens(), kMaxLiveTokens));
}

// Rough, and on the dear side for an ordinary card. In a mixture, a row brings experts of its own.
DraftPlan::Costs draft_costs(const Model& model, const Plan& plan) {
  const bool on_cpu = std::ranges::any_of(plan.parts, [](const ModelPart& part) { return !part.traits().own_memory; });
  const double experts = plan.limits.offload.expert_slots > 0 ? 0.4 : most_experts(model) > 0 ? 0.12 : 0;
  const double streamed = plan.limits.offload.streamed / static_cast<double>(model.layers.size());
  const double slowdown = 1 + streamed * (kMemoryOverBus - 1);
  const double token_bytes = static_cast<double>(plan.memory.pool_bytes) / plan.pool_tokens();
  const double token = token_bytes / static_cast<double>(weight_bytes_per_step(model)) / slowdown;
  return {.any_rows = on_cpu ? 0.1 : 0.25,
          .each_row = ((on_cpu ? 0.1 : 0.04) + experts) / slowdown,
          .each_token_read = token,
          .each_token_fetched = on_cpu ? token : token * kMemoryOverBus};
}

}  // namespace tidepool
