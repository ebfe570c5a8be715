#include "device/transfer.h"
#include "model/stage.h"

// Reuse of keys and values at other positions than they were computed for.
namespace tidepool {

void Stage::read_moved_rows(int index, int rows) {
  const auto& attention = std::get<AttentionMixer>(model_.layers[index].mixer);
  device_.read_rows({cache_->layer(state_index_[index - range_.first]), activations_->sources, rows,
                     attention.key_offset.data(), attention.gated, activations_->moved});
}

// Rotations add up, so append() re-rotates a stored key if it is told that the shift is its position.
void Stage::transplant(const StepInput& input, std::span<const MovedToken> moved) {
  cache_->open(input.batch.spans());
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
    const RopeSpec& rope = attention.rope;
    read_moved_rows(index, batch.row_count);
    AppendArgs append{.batch = batch,
                      .projections = {activations_->moved, attention.gated},
                      .rope = {rope.turns.data(), 2 * static_cast<int>(rope.turns.values.size()), rope.adjacent},
                      .key_offset = attention.key_offset.data(),
                      .queries = activations_->queries};
    cache_->store_rows(state_index_[index - range_.first], append);
  }
}

// The first layer's keys and values depend on no context, so one layer's work gives the true ones of the second.
std::vector<float> Stage::measure_deviations(const StepInput& input) {
  const Batch batch = upload_input(input).batch;
  if (range_.end < 2) return std::vector<float>(batch.row_count);
  embed(batch);
  mix(0, batch);
  feed_forward(model_.layers[0], activations_->residual, batch.row_count);

  const Layer& second = model_.layers[1];
  const auto& attention = std::get<AttentionMixer>(second.mixer);
  const Projections layout{.gated = attention.gated};
  const int values = layout.values_offset(attention.shape);
  const int stride = layout.row_size(attention.shape);
  project(second.mixer_in, activations_->residual, batch.row_count, second.mixer_norm, activations_->projected);
  read_moved_rows(1, batch.row_count);
  device_.compare_rows({activations_->projected + values, activations_->moved + values, batch.row_count,
                        stride - values, stride, activations_->deviations});
  return download(device_, activations_->deviations, batch.row_count);
}

}  // namespace tidepool
