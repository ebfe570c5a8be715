#include "model/stage.h"

#include "model/embedding.h"

namespace tidepool {

Stage::Stage(Device& device, Model& model, LayerRange range, const StepLimits& limits)
    : layers_(device, model, range, limits) {
  if (range.ends(model)) sampler_.emplace(device, logits_.emplace(device, model, limits), limits);
}

void Stage::plan(const Backend& backend, const Model& model, LayerRange range, const StepLimits& limits,
                 Footprint& footprint) {
  LayerStack::plan(backend, model, range, limits, footprint);
  if (!range.ends(model)) return;
  footprint.memory.scratch_bytes += Logits::bytes(model, limits);
  Sampler::plan(model, limits, footprint);
}

void Stage::forward(const StepInput& input, const Stage* previous, LayerObserver* observer) {
  const BlockOps& ops = layers_.ops();
  if (previous != nullptr) receive(previous->layers_.ops(), input.batch.rows().size());
  const Step step = layers_.upload(input);
  if (sampler_) sampler_->defer(step);
  if (input.takes_sample) sampler().feed_back(step);
  layers_.run(step, Pass::target, [&] {
    if (previous == nullptr) embed(ops, step.batch);
    const float* outputs = layers_.forward(step, observer);
    if (outputs == nullptr) return;
    logits_->compute(ops, ops.model.head, outputs, step.outputs());
    sampler_->sample(step);
  });
}

void Stage::receive(const BlockOps& previous, size_t rows) {
  const BlockOps& ops = layers_.ops();
  const auto take = [&](float* to, const float* from, size_t width) {
    const std::vector<float> values = download(previous.device, from, rows * width);
    ops.device.copy(to, values.data(), values.size() * sizeof(float));
  };
  take(ops.rows.residual, previous.rows.residual, ops.model.hidden);
  if (ops.model.token_inputs) take(ops.rows.token_inputs, previous.rows.token_inputs, ops.model.token_input_width());
}

}  // namespace tidepool
