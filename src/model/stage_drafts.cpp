#include <algorithm>
#include <bit>

#include "device/transfer.h"
#include "model/stage.h"

// Accepting drafts, and how a drafter with a bridge follows its target within the target's own step.
namespace tidepool {

void Stage::accept(const AcceptedPath& path) {
  if (cache_) cache_->accept(path);
  if (ring_) ring_->accept(path);
  DeltaShape shape;  // which all recurrent layers share
  std::vector<AcceptDeltaArgs::Layer> layers;
  for (int index = range_.first; index < range_.end; ++index) {
    const int state = state_index_[index - range_.first];
    if (const auto* delta = std::get_if<DeltaMixer>(&model_.layers[index].mixer)) {
      shape = delta->shape;
      layers.push_back({activations_->journals[state], states_[state].data<float>()});
    }
  }
  device_.accept_delta({shape, path, layers});
}

void Stage::carry(int sequence, int row) {
  const size_t width = model_.hidden;
  if (model_.bridge && model_.bridge->predicts_next())
    device_.copy(states_.back().data<float>() + sequence * width, target_->activations_->residual + row * width,
                 width * sizeof(float));
}

bool Stage::captures(int target_layer) const {
  return std::ranges::count(model_.bridge->captures, target_layer, &Bridge::Capture::layer) > 0;
}

// Every row of the target's step gets its keys and values here, so that accepting moves both models' rows alike.
void Stage::follow(int target_layer, const Batch& batch) {
  const Bridge& bridge = *model_.bridge;
  if (bridge.predicts_next()) {
    join_token_and_parent(batch, states_.back().data<float>(), target_->model_.output_norm.data(),
                          activations_->features);
  } else {
    for (const Bridge::Capture& capture : bridge.captures) {
      if (capture.layer != target_layer) continue;
      device_.matmul({.matrix = capture.projection.loaded.get(),
                      .in = target_->activations_->residual,
                      .rows = batch.row_count,
                      .accumulate = &capture != &bridge.captures.front(),
                      .out = activations_->features});
    }
  }
  if (target_layer != bridge.captures.back().layer) return;
  for (int index = 0; index < range_.end; ++index) {
    project(bridge.keys_and_values[index], activations_->features, batch.row_count, bridge.feature_norm,
            activations_->projected);
    const AttentionMixer& attention = *model_.layers[index].attention();
    AppendArgs append = append_args(attention, batch);
    append.kv = cache_->layer(index);
    append.kv.shape.heads = 0;
    scale_keys_and_values(attention, append.kv.shape, batch.row_count);
    device_.append(append);
  }
}

void Stage::join_token_and_parent(const Batch& batch, const float* carried, const float* norm, float* out) {
  const Bridge& bridge = *model_.bridge;
  float* bridged = activations_->bridged;
  device_.parent_rows({batch, model_.hidden, target_->activations_->residual, carried, norm, model_.epsilon, bridged});
  project(bridge.captures.front().projection, bridged, batch.row_count, bridge.capture_norm, out);
  embed(batch, bridged);
  device_.matmul({.matrix = bridge.token_projection.loaded.get(),
                  .in = bridged,
                  .rows = batch.row_count,
                  .norm = bridge.token_norm.data(),
                  .epsilon = model_.epsilon,
                  .accumulate = true,
                  .out = out});
}

std::vector<DraftCandidate> Stage::read_guesses(int rows) {
  return download(device_, activations_->guesses, static_cast<size_t>(rows) * kTopTokens);
}

}  // namespace tidepool
