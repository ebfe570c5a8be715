#pragma once

#include <array>

#include "model/mixers/attention_layers.h"
#include "model/mixers/delta_layers.h"

namespace tidepool {

// A stage's layers, by kind of mixer.
struct Mixers {
  Mixers(const Model& model, LayerRange range, const StepLimits& limits)
      : delta(model, range, limits), attention(model, range, limits) {}

  // A saved state has their parts in this order, so a new kind goes last.
  std::array<MixerLayers*, 2> all() { return {&delta, &attention}; }

  MixerLayers& of(const DeltaMixer& /*kind*/) { return delta; }
  MixerLayers& of(const AttentionMixer& /*kind*/) { return attention; }
  MixerLayers& of(const Layer& layer) {
    return std::visit([this](const auto& kind) -> MixerLayers& { return of(kind); }, layer.mixer);
  }

  DeltaLayers delta;
  AttentionLayers attention;
};

}  // namespace tidepool
