#include "model/mixers/delta_layers.h"

#include <fmt/core.h>

namespace tidepool {

std::string DeltaMixer::summary() const {
  return fmt::format("Gated DeltaNet, {} key and {} value heads", shape.key_heads, shape.value_heads);
}

DeltaLayers::Journals::Journals(Arena& arena, const DeltaLayers& owner) {
  const size_t rows = owner.limits_.accepts_drafts ? owner.limits_.kv.generated_rows : 0;
  for (const auto& [layer, mixer] : owner.mixers_)
    of_layer[layer] = arena.take<float>(rows * mixer->shape.journal_floats());
}

void DeltaLayers::size_activations(Activations::Sizes& sizes) const {
  for (const auto& [layer, mixer] : mixers_) {
    sizes.projected.raise(limits_.rows(), mixer->shape.row_size());
    sizes.mixed.raise(limits_.rows(), mixer->shape.outputs());
  }
}

void DeltaLayers::plan(Footprint& footprint) const {
  for (const auto& [layer, mixer] : mixers_) {
    footprint.ops.delta.push_back(mixer->shape);
    SequenceState::plan(mixer->shape.state_floats() * sizeof(float), limits_, footprint.memory);
  }
  footprint.memory.scratch_bytes += DeviceArrays<Journals>::bytes(*this);
}

void DeltaLayers::allocate(Device& device, SequenceState& state) {
  device_ = &device;
  for (const auto& [layer, mixer] : mixers_)
    states_[layer] = reinterpret_cast<float*>(state.add(mixer->shape.state_floats() * sizeof(float)));
  journals_.emplace(device, *this);
}

const float* DeltaLayers::forward(const BlockOps& ops, int layer, const Step& step) {
  const DeltaMixer& mixer = *mixers_.at(layer);
  ops.project_mixer_input(ops.model.layers[layer], step.rows(), ops.rows.projected);
  ops.device.gated_delta({.shape = mixer.shape,
                          .batch = step.batch,
                          .in = ops.rows.projected,
                          .conv = mixer.conv.data(),
                          .decay = mixer.decay.data(),
                          .dt_bias = mixer.dt_bias.data(),
                          .norm = mixer.norm.data(),
                          .epsilon = ops.model.epsilon,
                          .state = states_.at(layer),
                          .out = ops.rows.mixed,
                          .journal = (*journals_)->of_layer.at(layer)});
  return ops.rows.mixed;
}

// One op takes all layers, which a model gives one shape.
void DeltaLayers::accept(const AcceptedPath& path) {
  if (mixers_.empty()) return;
  std::vector<AcceptDeltaArgs::Layer> layers;
  for (const auto& [layer, state] : states_)
    layers.push_back({.journal = (*journals_)->of_layer.at(layer), .state = state});
  device_->accept_delta({.shape = mixers_.begin()->second->shape, .path = path, .layers = layers});
}

}  // namespace tidepool
