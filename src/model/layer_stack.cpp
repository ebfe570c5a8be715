#include "model/layer_stack.h"

#include <algorithm>

#include "model/feed_forward.h"

namespace tidepool {
namespace {

Activations::Sizes size_activations(const Model& model, LayerRange range, const StepLimits& limits, Mixers& mixers) {
  const size_t rows = limits.rows();
  Activations::Sizes sizes;
  sizes.residual.raise(rows, model.hidden);
  sizes.token_inputs.raise(rows, model.token_input_width());
  sizes.projected.raise(rows, model.token_input_width());
  if (range.ends(model)) sizes.selected.raise(limits.output_rows, model.hidden);
  for (const MixerLayers* kind : mixers.all()) kind->size_activations(sizes);
  for (int index = range.first; index < range.end; ++index) {
    const Layer& layer = model.layers[index];
    if (layer.output_norms) sizes.branch.raise(rows, model.hidden);
    if (layer.mixer_norm_bias.present()) sizes.normed.raise(rows, model.hidden);
    size_feed_forward(model, layer, rows, sizes);
  }
  return sizes;
}

// Folds a number into a replay's key.
uint64_t mix_in(uint64_t key, int field) { return key * 1'000'003 + field; }

// These settle the address of every input and the size of every op.
uint64_t key_of_shape(const Step& step, Pass pass) {
  const Batch& batch = step.batch;
  uint64_t key = 0;
  for (const int field : {static_cast<int>(pass), batch.row_count, batch.generated_spans, batch.draft_rows,
                          batch.draft_spans, step.outputs(), static_cast<int>(step.input.samples.size())})
    key = mix_in(key, field);
  return key;
}

}  // namespace

LayerStack::LayerStack(Device& device, Model& model, LayerRange range, const StepLimits& limits)
    : range_(range),
      weights_(device, model, range, limits.offload),
      uploader_(device, limits),
      state_(device, limits),
      mixers_(model, range, limits),
      activations_(device, size_activations(model, range, limits, mixers_)),
      ops_{.device = device, .model = model, .rows = *activations_} {
  for (MixerLayers* kind : mixers_.all()) kind->allocate(device, state_);
}

void LayerStack::plan(const Backend& backend, const Model& model, LayerRange range, const StepLimits& limits,
                      Footprint& footprint) {
  OpLimits& ops = footprint.ops;
  ops.rows = std::max(ops.rows, limits.kv.step_rows);
  ops.generated_rows = std::max(ops.generated_rows, limits.kv.generated_rows);
  ops.context = limits.kv.context;
  ops.paged = limits.kv.paged();
  ops.sparse |= limits.kv.prefill.approximate();

  StageWeights::plan(backend, model, range, limits.offload, footprint);
  Mixers mixers(model, range, limits);
  for (const MixerLayers* kind : mixers.all()) kind->plan(footprint);
  footprint.memory.scratch_bytes +=
      StepUploader::bytes(limits) + DeviceArrays<Activations>::bytes(size_activations(model, range, limits, mixers));
}

void LayerStack::run(const Step& step, Pass pass, const std::function<void()>& enqueue) {
  bool replays = step.batch.prompts.empty() && weights_.stream() == nullptr;
  uint64_t key = key_of_shape(step, pass);
  for (MixerLayers* kind : mixers_.all()) {
    const std::optional<int> variant = kind->begin_step(step);
    replays = replays && variant;
    key = mix_in(key, variant.value_or(0));
  }
  if (replays) {
    device().replay(key, enqueue);
  } else {
    enqueue();
  }
  if (device().reads_sources()) ops_.model.check_files_unchanged();
  for (MixerLayers* kind : mixers_.all()) kind->end_step(step);
}

const float* LayerStack::forward(const Step& step, LayerObserver* observer) {
  const Model& model = ops_.model;
  LayerStream* stream = weights_.stream();
  const Tap* tap = step.input.tap;
  float* outputs = nullptr;
  for (int index = range_.first; index < range_.end; ++index) {
    if (stream != nullptr) stream->acquire(index, step.rows());
    mix(index, step);
    if (tap != nullptr && index == tap->layers.back()) break;
    CpuBlocks* cpu = stream != nullptr ? stream->cpu_for(index, step.rows()) : nullptr;
    if (cpu != nullptr) stream->release(index, step.rows());  // so that the bus works while the CPU does

    // After the last mixer, only the rows that yield logits matter.
    const bool last = index + 1 == std::ssize(model.layers);
    const bool observed = observer != nullptr && observer->observes(index);
    const bool all_rows = !last || observed || needs_all_rows(model.layers[index]);
    if (all_rows) feed_forward(ops_, index, ops_.rows.residual, step.rows(), cpu);
    if (observed) observer->observe(index, step.batch);
    if (last && step.outputs() > 0) {
      outputs = select_outputs(step);
      if (!all_rows) feed_forward(ops_, index, outputs, step.outputs(), cpu);
    }
    if (stream != nullptr && cpu == nullptr) stream->release(index, step.rows());
  }
  return outputs;
}

void LayerStack::mix(int index, const Step& step) {
  const Layer& layer = ops_.model.layers[index];
  float* residual = ops_.rows.residual;
  const float* mixed = mixers_.of(layer).forward(ops_, index, step);
  device().matmul(ops_.block_output(layer, layer.mixer_out, mixed, step.rows(), residual));
  if (layer.output_norms) ops_.add_normed(ops_.rows.branch, step.rows(), layer.output_norms->mixer, residual);
}

float* LayerStack::select_outputs(const Step& step) {
  if (step.outputs() == step.rows()) return ops_.rows.residual;
  device().gather({.in = ops_.rows.residual,
                   .indices = step.output_rows,
                   .rows = step.outputs(),
                   .width = ops_.model.hidden,
                   .out = ops_.rows.selected});
  return ops_.rows.selected;
}

void LayerStack::accept(const AcceptedPath& path) {
  for (MixerLayers* kind : mixers_.all()) kind->accept(path);
}

void LayerStack::relocate_keys(StepInput input, std::span<const MovedToken> moved) {
  std::vector<int32_t> sources;
  for (const MovedToken& token : moved) {
    input.batch.set_position(static_cast<int>(sources.size()), token.shift);
    sources.push_back(token.source);
  }
  mixers_.attention.relocate_keys(ops_, upload(input).batch, sources);
}

}  // namespace tidepool
