#include "model/feed_forward.h"

namespace tidepool {
namespace {

void run_dense_block(const BlockOps& ops, int index, float* residual, int rows, CpuBlocks* cpu) {
  const Layer& layer = ops.model.layers[index];
  float* inner = ops.rows.projected;
  const MatmulArgs up =
      layer.parallel ? ops.projection(layer.gate_up, ops.rows.normed, rows, {}, inner)
                     : ops.block_input(layer.gate_up, residual, rows, layer.ffn_norm, layer.ffn_norm_bias, inner);
  const MatmulArgs down = ops.block_output(layer, layer.down, inner, rows, residual);
  const MatrixSource& source = layer.gate_up.source;
  if (cpu != nullptr) return cpu->feed_forward(index, up, down);
  if (source.gated) return ops.device.feed_forward(up, down);
  ops.device.matmul(up);
  ops.device.gate(
      {.activation = source.activation, .gates = inner, .rows = rows, .width = source.outputs(), .out = inner});
  ops.device.matmul(down);
}

void add_experts(const BlockOps& ops, const Layer& layer, const float* in, int rows, float* out) {
  const Mixture& mixture = layer.mixture.value();
  const bool own_norms = mixture.router_norm.present();
  float* logits = ops.rows.projected;
  ops.project(mixture.router, in, rows, own_norms ? mixture.router_norm : layer.ffn_norm, logits);
  if (mixture.logit_cap > 0)
    ops.device.cap({.values = logits, .rows = rows, .width = mixture.routing().logits(), .cap = mixture.logit_cap});
  ops.device.mix_experts({.experts = mixture.experts.loaded.get(),
                          .logits = logits,
                          .biases = mixture.biases.data(),
                          .scales = mixture.scales.data(),
                          .in = in,
                          .rows = rows,
                          .norm = (own_norms ? mixture.input_norm : layer.ffn_norm).data(),
                          .epsilon = ops.model.epsilon,
                          .out = out});
}

// branch = norm(branch) + norm(experts(residual))
void add_experts_beside_dense(const BlockOps& ops, const Layer& layer, const float* residual, int rows) {
  const int hidden = ops.model.hidden;
  ops.device.normalize({.in = ops.rows.branch,
                        .rows = rows,
                        .width = hidden,
                        .weights = layer.mixture->dense_output_norm.data(),
                        .epsilon = ops.model.epsilon,
                        .out = ops.rows.branch});
  ops.device.fill(ops.rows.normed, 0, sizeof(float) * rows * hidden);
  add_experts(ops, layer, residual, rows, ops.rows.normed);
  ops.add_normed(ops.rows.normed, rows, layer.mixture->output_norm, ops.rows.branch);
}

void gate_token_input(const BlockOps& ops, int index, float* residual, int rows) {
  const Layer& layer = ops.model.layers[index];
  const auto& [gate, out, norm] = layer.token_gate.value();
  const int width = gate.outputs();
  float* inner = ops.rows.projected;
  ops.project(gate, residual, rows, {}, inner);
  ops.device.gate({.activation = Activation::gelu,
                   .gates = inner,
                   .rows = rows,
                   .width = width,
                   .values = ops.rows.token_inputs + static_cast<size_t>(index) * width,
                   .value_stride = ops.model.token_input_width(),
                   .out = inner});
  ops.project(out, inner, rows, {}, ops.rows.branch);
  ops.add_normed(ops.rows.branch, rows, norm, residual, layer.output_norms->scale);
}

}  // namespace

void size_feed_forward(const Model& model, const Layer& layer, size_t rows, Activations::Sizes& sizes) {
  sizes.projected.raise(rows, layer.gate_up.outputs());
  if (layer.token_gate) sizes.projected.raise(rows, layer.token_gate->gate.outputs());
  if (layer.mixture) sizes.projected.raise(rows, layer.mixture->router.outputs());
  if (layer.mixture && layer.gate_up.present()) sizes.normed.raise(rows, model.hidden);
}

void feed_forward(const BlockOps& ops, int index, float* residual, int rows, CpuBlocks* cpu) {
  const Layer& layer = ops.model.layers[index];
  if (!layer.gate_up.present()) return add_experts(ops, layer, residual, rows, residual);
  run_dense_block(ops, index, residual, rows, cpu);
  if (!layer.output_norms) return;
  if (layer.mixture) add_experts_beside_dense(ops, layer, residual, rows);
  ops.add_normed(ops.rows.branch, rows, layer.output_norms->ffn, residual,
                 layer.token_gate ? 1 : layer.output_norms->scale);
  if (layer.token_gate) gate_token_input(ops, index, residual, rows);
}

}  // namespace tidepool
