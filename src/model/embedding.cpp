#include "model/embedding.h"

#include <cmath>
#include <numbers>

namespace tidepool {
namespace {

// The projection is meant to be divided by the root of the hidden size, which a norm notices through its epsilon alone.
void embed_token_inputs(const BlockOps& ops, const TokenInputs& inputs, const Batch& batch) {
  const auto width = static_cast<int>(inputs.norm.values.size());
  ops.device.embed({.table = inputs.table.loaded.get(),
                    .batch = batch,
                    .out = ops.rows.token_inputs,
                    .scale = std::sqrt(static_cast<float>(width))});
  ops.project(inputs.projection, ops.rows.residual, batch.row_count, {}, ops.rows.projected);
  ops.device.normalize({.in = ops.rows.projected,
                        .rows = batch.row_count * (ops.model.token_input_width() / width),
                        .width = width,
                        .weights = inputs.norm.data(),
                        .epsilon = ops.model.epsilon * static_cast<float>(ops.model.hidden),
                        .accumulate = true,
                        .scale = 1 / std::numbers::sqrt2_v<float>,
                        .out = ops.rows.token_inputs});
}

}  // namespace

void embed(const BlockOps& ops, const Batch& batch) {
  const Model& model = ops.model;
  ops.device.embed({.table = model.embedding.loaded.get(),
                    .batch = batch,
                    .out = ops.rows.residual,
                    .scale = model.embedding_scale});
  if (model.token_inputs) embed_token_inputs(ops, *model.token_inputs, batch);
}

}  // namespace tidepool
