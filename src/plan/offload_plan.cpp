#include "plan/offload_plan.h"

#include <algorithm>

namespace tidepool {

int most_experts(const Model& model) {
  int most = 0;
  for (const Layer& layer : model.layers) most = std::max(most, layer.mixture ? layer.mixture->routing().experts : 0);
  return most;
}

std::vector<Offload> offload_ladder(const Model& model, const Settings& settings) {
  constexpr int kUsuallyKept = 4;  // KVBoost's default for either flag
  const auto layers = static_cast<int>(model.layers.size());
  Offload offload{.embedding = !model.tied(),
                  .end = layers,
                  .cpu_blocks = settings.cpu_blocks.value_or(0),
                  .cpu_threads = settings.threads};
  if (settings.keeps_layers()) {
    offload.first = std::min(settings.keep_first.value_or(kUsuallyKept), layers);
    offload.end = std::max(layers - settings.keep_last.value_or(kUsuallyKept), offload.first);
    offload.streamed = offload.end - offload.first;
  }
  std::vector<Offload> ladder = {offload};
  for (int slots = most_experts(model) - 1; slots > 0; --slots) {
    offload.expert_slots = slots;
    ladder.push_back(offload);
  }
  // Until there are more streamed layers than slots for them, nothing is saved.
  for (int streamed = kPrefetchLanes + 1; streamed <= layers && !settings.keeps_layers(); ++streamed) {
    offload.streamed = streamed;
    ladder.push_back(offload);
  }
  return ladder;
}

}  // namespace tidepool
