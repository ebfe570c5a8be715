#pragma once

#include "model/activations.h"
#include "model/model.h"

namespace tidepool {

// The products and norms that all blocks of a model are made of, on one device.
struct BlockOps {
  Device& device;
  const Model& model;
  const Activations& rows;

  // out = linear(RMS norm(in)), or without the norm if that is absent.
  MatmulArgs projection(const Linear& linear, const float* in, int count, const Constants<float>& norm,
                        float* out) const {
    return {.matrix = linear.loaded.get(),
            .in = in,
            .rows = count,
            .norm = norm.data(),
            .epsilon = model.epsilon,
            .bias = linear.bias.data(),
            .out = out};
  }
  void project(const Linear& linear, const float* in, int count, const Constants<float>& norm, float* out) const {
    device.matmul(projection(linear, in, count, norm, out));
  }

  // The same behind either kind of norm. A product applies an RMS norm itself; a LayerNorm is enqueued here.
  MatmulArgs block_input(const Linear& linear, const float* in, int count, const Constants<float>& norm,
                         const Constants<float>& norm_bias, float* out) const {
    if (!norm_bias.present()) return projection(linear, in, count, norm, out);
    device.normalize({.in = in,
                      .rows = count,
                      .width = model.hidden,
                      .weights = norm.data(),
                      .bias = norm_bias.data(),
                      .epsilon = model.epsilon,
                      .out = rows.normed});
    return projection(linear, rows.normed, count, {}, out);
  }
  void project_mixer_input(const Layer& layer, int count, float* out) const {
    device.matmul(block_input(layer.mixer_in, rows.residual, count, layer.mixer_norm, layer.mixer_norm_bias, out));
  }

  // Straight onto the residual stream or, if a norm comes between, into `branch`.
  MatmulArgs block_output(const Layer& layer, const Linear& linear, const float* in, int count, float* residual) const {
    MatmulArgs args = projection(linear, in, count, {}, layer.output_norms ? rows.branch : residual);
    args.accumulate = !layer.output_norms;
    return args;
  }

  // out = (out + norm(in)) * scale
  void add_normed(const float* in, int count, const Constants<float>& norm, float* out, float scale = 1) const {
    device.normalize({.in = in,
                      .rows = count,
                      .width = model.hidden,
                      .weights = norm.data(),
                      .epsilon = model.epsilon,
                      .accumulate = true,
                      .scale = scale,
                      .out = out});
  }
};

}  // namespace tidepool
