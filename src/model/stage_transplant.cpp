#include "device/transfer.h"
#include "model/stage.h"

// Reuse of keys and values at other positions than they were computed for.
namespace tidepool {

// Rotations add up, so append() re-rotates a stored key if it is told that the shift is its position.
void Stage::relocate_keys(const StepInput& input, std::span<const MovedToken> moved) {
  StepInput shifted = input;
  std::vector<int32_t> sources;
  for (const MovedToken& token : moved) {
    shifted.batch.set_position(static_cast<int>(sources.size()), token.shift);
    sources.push_back(token.source);
  }
  device_.copy(activations_->sources, sources.data(), sources.size() * sizeof(int32_t));
  const Batch batch = upload_input(shifted).batch;
  for (int index = range_.first; index < range_.end; ++index) {
    const auto& attention = std::get<AttentionMixer>(model_.layers[index].mixer);
    if (attention.kv_layer) continue;
    const RopeSpec& rope = attention.rope;
    const int layer = state_index_[index - range_.first];
    device_.read_rows({cache_->layer(layer), activations_->sources, batch.row_count, attention.key_offset.data(),
                       activations_->projected});
    AppendArgs append{.batch = batch,
                      .projections = {activations_->projected},
                      .rope = rope.times(1),  // stored keys have the magnitude already
                      .key_offset = attention.key_offset.data()};
    cache_->store_rows(layer, append);
  }
}

void Stage::weigh_tokens(int index, LayerRange layers, const Span& span) {
  const int tokens = span.start + span.rows;
  if (index == range_.first) device_.fill(activations_->token_weights, 0, tokens * sizeof(float));
  const AttentionMixer* attention = model_.layers[index].attention();
  if (index < layers.first || index >= layers.end || attention == nullptr || model_.in_ring(*attention) ||
      attention->kv_layer)
    return;
  device_.weigh_tokens({cache_->layer(state_index_[index - range_.first]), span.sequence, tokens, span.rows,
                        activations_->queries, activations_->token_weights});
}

void Stage::add_token_weights(std::span<float> weights) {
  const std::vector<float> own = download(device_, activations_->token_weights, weights.size());
  std::ranges::transform(weights, own, weights.begin(), std::plus());
}

}  // namespace tidepool
