#include "plan/tuning.h"

#include <memory>

#include "plan/expected_speed.h"

namespace tidepool {
namespace {

constexpr size_t kLeastMeasuredBytes = size_t{256} << 20;  // that a step reads
constexpr double kLeastGain = 1.15;                        // that is worth busy cores and a second copy of weights

// Of a plan that has none.
Plan with_cpu_blocks(Plan plan, const Model& model, int blocks) {
  plan.limits.offload.cpu_blocks = blocks;
  const MemoryUse copies{.host_weights_bytes = CpuBlocks::bytes(model, plan.limits.offload.cpu_block_layers(model))};
  plan.parts.front().memory += copies;
  plan.memory += copies;
  return plan;
}

}  // namespace

std::optional<Rates> find_rates(const Model& model, const Plan& plan) {
  if (weight_bytes_per_step(model) < kLeastMeasuredBytes) return {};
  if (plan.gpu() != nullptr && plan.gpu()->backend().device_count() == 0) return Rates();
  const std::unique_ptr<Device> gpu = plan.gpu() != nullptr ? open_device(*plan.gpu()) : nullptr;
  const std::unique_ptr<Device> cpu = plan.may_use_cpu() ? open_device({.threads = plan.device.threads}) : nullptr;
  return measure_rates(gpu.get(), cpu.get());
}

Plan tune(Plan plan, const Model& model, const Settings& settings, const Resources& resources, const Rates& rates) {
  plan.rates = rates;
  plan.tuned = true;
  // The CPU rounds the inputs of its products to 8 bits.
  if (settings.cpu_blocks || settings.precision == Precision::f16) return plan;

  const size_t usable_bytes = resources.uncapped_host_bytes / 8 * 7;
  Plan best = plan;
  double to_beat = expected_step_seconds(model, plan).most / kLeastGain;
  for (int blocks = 1; blocks <= plan.limits.offload.streamed; ++blocks) {
    const Plan shared = with_cpu_blocks(plan, model, blocks);
    const double seconds = expected_step_seconds(model, shared).most;
    if (seconds >= to_beat || shared.host_ram_bytes() > usable_bytes) continue;
    best = shared;
    to_beat = seconds;
  }
  return best;
}

}  // namespace tidepool
