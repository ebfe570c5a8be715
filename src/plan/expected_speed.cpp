#include "plan/expected_speed.h"

#include <algorithm>

namespace tidepool {
namespace {

// Both are fitted to measured decode speeds: of three shapes on an H200, and of a dense one on a Xeon.
constexpr double kGpuLayerSeconds = 22e-6;  // beside reading its weights
constexpr double kCpuShareOfRate = 0.75;

size_t routed_bytes(const Layer& layer) {
  if (!layer.mixture) return 0;
  const auto& [routing, experts] = layer.mixture->experts.source;
  return routing.used * experts.front().bytes();
}

size_t block_bytes(const Layer& layer) { return layer.gate_up.source.bytes() + layer.down.source.bytes(); }

// All that streaming moves.
size_t matrix_bytes(const Layer& layer) {
  return layer.mixer_in.source.bytes() + layer.mixer_out.source.bytes() + block_bytes(layer) +
         (layer.mixture ? layer.mixture->router.source.bytes() : 0);
}

size_t bytes_per_step(const Layer& layer) {
  const bool shares = layer.mixture && layer.mixture->routing().shared != SharedExpert::none;
  return matrix_bytes(layer) + routed_bytes(layer) + (shares ? layer.mixture->experts.source.each.back().bytes() : 0);
}

double bytes_missed_at_random(const Model& model, int slots) {
  double bytes = 0;
  for (const Layer& layer : model.layers) {
    if (!layer.mixture || ExpertSlots{slots}.hold_all(layer.mixture->routing())) continue;
    bytes += static_cast<double>(routed_bytes(layer)) * (1 - 1.0 * slots / layer.mixture->routing().experts);
  }
  return bytes;
}

// Bytes that each reads in a step.
struct Traffic {
  size_t gpu = 0;
  size_t cpu = 0;
  size_t bus = 0;
  int gpu_layers = 0;
};

Traffic traffic_of(const Model& model, const Plan& plan) {
  Traffic traffic;
  for (const ModelPart& part : plan.parts) {
    const auto [first, end] = part.layers;
    if (first == end) continue;
    size_t& bytes = part.on_gpu() ? traffic.gpu : traffic.cpu;
    for (int layer = first; layer < end; ++layer) bytes += bytes_per_step(model.layers[layer]);
    if (part.layers.ends(model)) bytes += model.head.source.bytes();
    if (part.on_gpu()) traffic.gpu_layers += end - first;
  }
  for (const int layer : plan.limits.offload.streamed_layers()) traffic.bus += matrix_bytes(model.layers[layer]);
  for (const int layer : plan.limits.offload.cpu_block_layers(model)) {
    const size_t bytes = block_bytes(model.layers[layer]);
    traffic.cpu += bytes;
    traffic.gpu -= bytes;
    traffic.bus -= bytes;
  }
  return traffic;
}

}  // namespace

size_t weight_bytes_per_step(const Model& model) {
  size_t bytes = model.head.source.bytes();
  for (const Layer& layer : model.layers) bytes += bytes_per_step(layer);
  return bytes;
}

// The devices compute in turn, and layers are streamed meanwhile. A missing expert holds everything up.
StepSeconds expected_step_seconds(const Model& model, const Plan& plan) {
  const Rates& rates = plan.rates;
  const Traffic traffic = traffic_of(model, plan);
  const auto seconds = [](size_t bytes, double rate) { return static_cast<double>(bytes) / rate; };
  const double computing = seconds(traffic.gpu, rates.gpu) + traffic.gpu_layers * kGpuLayerSeconds +
                           seconds(traffic.cpu, kCpuShareOfRate * rates.cpu);
  const double streaming =
      traffic.bus > 0 ? std::max(seconds(traffic.bus, rates.bus), seconds(traffic.bus + traffic.cpu, rates.cpu_and_bus))
                      : 0;
  const double least = std::max(computing, streaming);
  return {.least = least, .most = least + bytes_missed_at_random(model, plan.limits.offload.expert_slots) / rates.bus};
}

}  // namespace tidepool
