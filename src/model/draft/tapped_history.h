#pragma once

#include "model/layer_stack.h"

// What the drafters with feature taps share. Only their drafts pass through their layers. Their history's keys and
// values come from the target's features, within the target's own step.
namespace tidepool {

// Every row of the target's step is stored, a draft's too, so that accepting moves both models' rows alike.
inline void store_history(LayerStack& drafter, const float* features, const Batch& batch) {
  const BlockOps& ops = drafter.ops();
  const FeatureTaps& taps = ops.model.feature_taps.value();
  for (int layer = 0; layer < std::ssize(taps.keys_and_values); ++layer) {
    ops.project(taps.keys_and_values[layer], features, batch.row_count, taps.feature_norm, ops.rows.projected);
    drafter.attention().store(ops, layer, batch);
  }
}

inline void embed_as_target(const BlockOps& drafter, const Model& target, const Batch& batch, float* out) {
  drafter.device.embed(
      {.table = target.embedding.loaded.get(), .batch = batch, .out = out, .scale = drafter.model.embedding_scale});
}

}  // namespace tidepool
