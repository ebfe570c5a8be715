#include "model/stage.h"

#include <algorithm>

#include "device/transfer.h"

namespace tidepool {

void Stage::forward(const StepInput& input, Stage* previous) {
  if (previous != nullptr) {
    const size_t floats = input.batch.rows().size() * model_.hidden;
    const std::vector<float> residual = download(previous->device_, previous->activations_->residual, floats);
    device_.copy(activations_->residual, residual.data(), floats * sizeof(float));
  }
  if (cache_) cache_->open(input.batch.spans());
  const Uploaded step = upload_input(input);
  const std::optional<int> variant = cache_ ? cache_->replay_variant() : 0;
  if (!step.batch.prompts.empty() || !variant) return enqueue(step);

  // These settle the address of every input and the size of every op.
  uint64_t key = 0;
  for (const int field : {*variant, step.batch.row_count, step.batch.generated_spans, input.samples.empty() ? 0 : 1}) {
    key = key << 16 | static_cast<uint64_t>(field);
  }
  device_.replay(key, [&] { enqueue(step); });
}

// One copy carries it all. The edits, whose number varies between replays, come last.
Stage::Uploaded Stage::upload_input(const StepInput& input) {
  packed_input_.clear();
  const auto pack = [&]<typename Values>(const Values& values) {
    const std::byte* address = activations_->input + packed_input_.size();
    const auto bytes = std::as_bytes(std::span(values));
    packed_input_.insert(packed_input_.end(), bytes.begin(), bytes.end());
    return reinterpret_cast<const typename Values::value_type*>(address);
  };
  // The types that need 8-byte alignment go first.
  const Row* rows = pack(input.batch.rows());
  const SampleRow* samples = pack(input.samples);
  const Span* spans = pack(input.batch.spans());
  const int32_t* output_rows = pack(input.output_rows);
  const LogitEdit* edits = pack(input.edits);
  device_.copy(activations_->input, packed_input_.data(), packed_input_.size());
  return {input.batch.batch(rows, spans),
          output_rows,
          static_cast<int>(input.output_rows.size()),
          input.samples.empty() ? nullptr : samples,
          edits,
          input.tap};
}

void Stage::enqueue(const Uploaded& step) {
  if (range_.first == 0) embed(step.batch);
  for (int index = range_.first; index < range_.end; ++index) {
    mix(index, step.batch);
    if (step.tap != nullptr && std::ranges::binary_search(step.tap->layers, index)) {
      const size_t width = model_.layers[index].mixer_in.source.outputs();
      step.tap->read(index, download(device_, activations_->projected, step.batch.row_count * width));
      if (index == step.tap->layers.back()) return;
    }
    if (index + 1 == std::ssize(model_.layers)) return finish(step);
    feed_forward(model_.layers[index], activations_->residual, step.batch.row_count);
  }
}

void Stage::embed(const Batch& batch) {
  device_.embed({model_.embedding.loaded.get(), batch, activations_->residual, model_.embedding_scale});
}

void Stage::mix(int index, const Batch& batch) {
  const Layer& layer = model_.layers[index];
  const int state = state_index_[index - range_.first];
  project(layer.mixer_in, activations_->residual, batch.row_count, layer.mixer_norm, activations_->projected);
  if (const auto* attention = std::get_if<AttentionMixer>(&layer.mixer)) {
    const RopeSpec& rope = attention->rope;
    cache_->attend(
        state,
        {.batch = batch,
         .projections = {activations_->projected, attention->gated},
         .query_norm = attention->query_norm.data(),
         .key_norm = attention->key_norm.data(),
         .epsilon = model_.epsilon,
         .rope = {rope.turns.data(), 2 * static_cast<int>(rope.turns.values.size()), rope.adjacent, rope.magnitude},
         .key_offset = attention->key_offset.data(),
         .score_scale = attention->score_scale,
         .queries = activations_->queries},
        activations_->mixed);
  } else {
    const auto& delta = std::get<DeltaMixer>(layer.mixer);
    device_.gated_delta({.shape = delta.shape,
                         .batch = batch,
                         .in = activations_->projected,
                         .conv = delta.conv.data(),
                         .decay = delta.decay.data(),
                         .dt_bias = delta.dt_bias.data(),
                         .norm = delta.norm.data(),
                         .epsilon = model_.epsilon,
                         .state = states_[state].data<float>(),
                         .out = activations_->mixed});
  }
  add_projection(layer.mixer_out, activations_->mixed, batch.row_count, activations_->residual);
}

void Stage::feed_forward(const Layer& layer, float* residual, int rows) {
  project(layer.gate_up, residual, rows, layer.ffn_norm, activations_->projected);
  add_projection(layer.down, activations_->projected, rows, residual);
}

// After the last mixer, only the rows that yield logits matter.
void Stage::finish(const Uploaded& step) {
  if (step.outputs == 0) return;
  float* residual = activations_->residual;
  if (step.outputs < step.batch.row_count) {
    device_.gather({residual, step.output_rows, step.outputs, model_.hidden, activations_->selected});
    residual = activations_->selected;
  }
  feed_forward(model_.layers.back(), residual, step.outputs);
  project(model_.head, residual, step.outputs, model_.output_norm, activations_->logits);
  if (step.samples == nullptr) return;
  device_.sample(
      {activations_->logits, step.outputs, model_.vocabulary, step.samples, step.edits, activations_->samples});
}

void Stage::project(const Linear& linear, const float* in, int rows, const Constants<float>& norm, float* out) {
  device_.matmul({linear.loaded.get(), in, rows, norm.data(), model_.epsilon, linear.bias.data(), false, out});
}

void Stage::add_projection(const Linear& linear, const float* in, int rows, float* residual) {
  device_.matmul({.matrix = linear.loaded.get(),
                  .in = in,
                  .rows = rows,
                  .bias = linear.bias.data(),
                  .accumulate = true,
                  .out = residual});
}

void Stage::sample(std::span<const SampleRow> samples, std::span<const LogitEdit> edits,
                   std::span<const RowMask> masks) {
  for (const RowMask& mask : masks) {
    device_.copy(activations_->mask, mask.allowed.data(), mask.allowed.size_bytes());
    device_.mask_logits({activations_->logits + static_cast<size_t>(mask.row) * model_.vocabulary, model_.vocabulary,
                         activations_->mask});
  }
  const Uploaded step = upload_input({.samples = samples, .edits = edits});
  device_.sample({activations_->logits, static_cast<int>(samples.size()), model_.vocabulary, step.samples, step.edits,
                  activations_->samples});
}

std::vector<float> Stage::read_logits(int rows, int first_row) {
  const size_t width = model_.vocabulary;
  return download(device_, activations_->logits + first_row * width, rows * width);
}

std::vector<Token> Stage::read_samples(int rows) { return download(device_, activations_->samples, rows); }

void Stage::set_recall(const Recall& recall) {
  if (cache_) cache_->set_recall(recall);
}

void Stage::keep(int sequence, int length) {
  if (cache_) cache_->keep(sequence, length);
}

}  // namespace tidepool
