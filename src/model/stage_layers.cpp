#include <cmath>
#include <numbers>

#include "model/stage.h"

// The blocks of a layer, as ops.
namespace tidepool {

void Stage::embed(const Batch& batch, float* out) {
  device_.embed(
      {(model_.bridge ? target_->model_ : model_).embedding.loaded.get(), batch, out, model_.embedding_scale});
}

// The projection is meant to be divided by the root of the hidden size, which a norm notices through its epsilon alone.
void Stage::embed_for_layers(const Batch& batch) {
  const auto& [table, to_layers, norm] = model_.token_inputs.value();
  const auto width = static_cast<int>(norm.values.size());
  device_.embed({table.loaded.get(), batch, activations_->token_inputs, std::sqrt(static_cast<float>(width))});
  project(to_layers, activations_->residual, batch.row_count, {}, activations_->projected);
  device_.normalize({.in = activations_->projected,
                     .rows = batch.row_count * (table.source.inputs() / width),
                     .width = width,
                     .weights = norm.data(),
                     .epsilon = model_.epsilon * static_cast<float>(model_.hidden),
                     .accumulate = true,
                     .scale = 1 / std::numbers::sqrt2_v<float>,
                     .out = activations_->token_inputs});
}

AppendArgs Stage::append_args(const AttentionMixer& attention, const Batch& batch) const {
  const RopeSpec& rope = attention.rope;
  return {.batch = batch,
          .projections = {activations_->projected, attention.gated},
          .query_norm = attention.query_norm.data(),
          .key_norm = attention.key_norm.data(),
          .epsilon = model_.epsilon,
          .norms_values = attention.norms_values,
          .rope = rope.times(rope.magnitude),
          .key_offset = attention.key_offset.data(),
          .score_scale = attention.score_scale,
          .queries = activations_->queries};
}

void Stage::scale_keys_and_values(const AttentionMixer& attention, const AttentionShape& projected, int rows) {
  const Projections layout{.gated = attention.gated};
  for (const auto& [first, factor] : {std::pair(layout.keys_offset(projected), attention.key_scale),
                                      std::pair(layout.values_offset(projected), attention.value_scale)}) {
    if (factor == 1) continue;
    device_.scale({.values = activations_->projected + first,
                   .rows = rows,
                   .width = projected.kv_heads * projected.head_size,
                   .stride = layout.row_size(projected),
                   .factor = factor});
  }
}

void Stage::mix(int index, const Uploaded& step) {
  const Layer& layer = model_.layers[index];
  const int rows = step.batch.row_count;
  float* residual = activations_->residual;
  const bool narrow = layer.attention() != nullptr && layer.attention()->narrow_head > 0;
  device_.matmul(block_input(layer.mixer_in, residual, rows, layer.mixer_norm, layer.mixer_norm_bias,
                             narrow ? activations_->branch : activations_->projected));
  const float* mixed = layer.attention() != nullptr ? attend(index, step) : recur(index, step.batch);
  device_.matmul(block_output(layer, layer.mixer_out, mixed, rows, residual));
  if (layer.output_norms) add_normed(activations_->branch, rows, layer.output_norms->mixer, residual);
}

const float* Stage::attend(int index, const Uploaded& step) {
  const Layer& layer = model_.layers[index];
  const AttentionMixer& attention = *layer.attention();
  const AttentionShape& shape = attention.shape;
  const int rows = step.batch.row_count;
  const int place = state_index_[index - range_.first];
  const bool in_ring = model_.in_ring(attention);
  float* mixed = activations_->mixed;
  if (attention.narrow_head > 0) {
    device_.resize_rows({activations_->branch, rows * (shape.heads + 2 * shape.kv_heads), attention.narrow_head,
                         shape.head_size, activations_->projected});
  }
  if (!attention.kv_layer) scale_keys_and_values(attention, shape, rows);

  AppendArgs append = append_args(attention, step.batch);
  append.kv = in_ring ? ring_->layer(place) : cache_->layer(place);
  if (attention.kv_layer) {
    AppendArgs queries_only = append;
    queries_only.kv.shape.kv_heads = 0;
    device_.append(queries_only);
  } else if (in_ring) {
    device_.append(append);
  } else {
    cache_->store_rows(place, append);
  }
  if (in_ring) {
    device_.attend({append.kv, step.batch, append.queries, append.projections, {}, mixed});
  } else {
    append.batch = attention.sees_block ? step.block : step.attending;
    cache_->attend(attention.kv_layer.value_or(index), place, append, mixed);
  }

  const int width = shape.heads * shape.head_size;
  if (attention.value_scale != 1) device_.scale({mixed, rows, width, width, 1 / attention.value_scale});
  if (const Linear& gate = attention.output_gate; gate.present()) {
    project(gate, activations_->residual, rows, layer.mixer_norm, activations_->branch);
    device_.gate(
        {Activation::softplus, activations_->branch, rows, width, width / gate.source.outputs(), mixed, width, mixed});
  }
  if (attention.narrow_head == 0) return mixed;
  device_.resize_rows({mixed, rows * shape.heads, shape.head_size, attention.narrow_head, activations_->queries});
  return activations_->queries;
}

const float* Stage::recur(int index, const Batch& batch) {
  const auto& delta = std::get<DeltaMixer>(model_.layers[index].mixer);
  const int state = state_index_[index - range_.first];
  device_.gated_delta({.shape = delta.shape,
                       .batch = batch,
                       .in = activations_->projected,
                       .conv = delta.conv.data(),
                       .decay = delta.decay.data(),
                       .dt_bias = delta.dt_bias.data(),
                       .norm = delta.norm.data(),
                       .epsilon = model_.epsilon,
                       .state = states_[state].data<float>(),
                       .out = activations_->mixed,
                       .journal = activations_->journals[state]});
  return activations_->mixed;
}

void Stage::feed_forward(int index, float* residual, int rows) {
  const Layer& layer = model_.layers[index];
  if (!layer.gate_up.present()) return mix_experts(layer, residual, rows, residual);

  float* inner = activations_->projected;
  const MatmulArgs up = layer.parallel
                            ? projection(layer.gate_up, activations_->normed, rows, {}, inner)
                            : block_input(layer.gate_up, residual, rows, layer.ffn_norm, layer.ffn_norm_bias, inner);
  const MatmulArgs down = block_output(layer, layer.down, inner, rows, residual);
  if (const MatrixSource& source = layer.gate_up.source; source.gated) {
    device_.feed_forward(up, down);
  } else {
    device_.matmul(up);
    device_.gate(
        {.activation = source.activation, .gates = inner, .rows = rows, .width = source.outputs(), .out = inner});
    device_.matmul(down);
  }
  if (!layer.output_norms) return;

  float* branch = activations_->branch;
  if (layer.mixture) {
    device_.normalize({branch, rows, model_.hidden, layer.mixture->dense_output_norm.data(), nullptr, model_.epsilon,
                       false, 1, branch});
    device_.fill(activations_->normed, 0, sizeof(float) * rows * model_.hidden);
    mix_experts(layer, residual, rows, activations_->normed);
    add_normed(activations_->normed, rows, layer.mixture->output_norm, branch);
  }
  add_normed(branch, rows, layer.output_norms->ffn, residual, layer.token_gate ? 1 : layer.output_norms->scale);
  if (layer.token_gate) gate_token_input(index, rows);
}

void Stage::mix_experts(const Layer& layer, const float* in, int rows, float* out) {
  const Mixture& mixture = layer.mixture.value();
  const bool own_norms = mixture.router_norm.present();
  float* logits = activations_->projected;
  project(mixture.router, in, rows, own_norms ? mixture.router_norm : layer.ffn_norm, logits);
  if (mixture.logit_cap > 0) device_.cap({logits, rows, mixture.routing().logits(), mixture.logit_cap});
  device_.mix_experts({mixture.experts.loaded.get(), logits, mixture.biases.data(), mixture.scales.data(), in, rows,
                       (own_norms ? mixture.input_norm : layer.ffn_norm).data(), model_.epsilon, out});
}

void Stage::gate_token_input(int index, int rows) {
  const Layer& layer = model_.layers[index];
  const auto& [gate, out, norm] = layer.token_gate.value();
  const int width = gate.source.outputs();
  float* inner = activations_->projected;
  project(gate, activations_->residual, rows, {}, inner);
  device_.gate({Activation::gelu, inner, rows, width, 1,
                activations_->token_inputs + static_cast<size_t>(index) * width,
                model_.token_inputs->table.source.inputs(), inner});
  project(out, inner, rows, {}, activations_->branch);
  add_normed(activations_->branch, rows, norm, activations_->residual, layer.output_norms->scale);
}

// A product applies an RMS norm itself. A LayerNorm is enqueued here.
MatmulArgs Stage::block_input(const Linear& linear, const float* in, int rows, const Constants<float>& norm,
                              const Constants<float>& norm_bias, float* out) {
  if (!norm_bias.present()) return projection(linear, in, rows, norm, out);
  device_.normalize(
      {in, rows, model_.hidden, norm.data(), norm_bias.data(), model_.epsilon, false, 1, activations_->normed});
  return projection(linear, activations_->normed, rows, {}, out);
}

// Straight onto the residual stream, unless a norm comes between.
MatmulArgs Stage::block_output(const Layer& layer, const Linear& linear, const float* in, int rows,
                               float* residual) const {
  MatmulArgs args = projection(linear, in, rows, {}, layer.output_norms ? activations_->branch : residual);
  args.accumulate = !layer.output_norms;
  return args;
}

void Stage::add_normed(const float* in, int rows, const Constants<float>& norm, float* out, float scale) {
  device_.normalize({in, rows, model_.hidden, norm.data(), nullptr, model_.epsilon, true, scale, out});
}

MatmulArgs Stage::projection(const Linear& linear, const float* in, int rows, const Constants<float>& norm,
                             float* out) const {
  return {linear.loaded.get(), in, rows, norm.data(), model_.epsilon, linear.bias.data(), false, out};
}

void Stage::project(const Linear& linear, const float* in, int rows, const Constants<float>& norm, float* out) {
  device_.matmul(projection(linear, in, rows, norm, out));
}

}  // namespace tidepool
