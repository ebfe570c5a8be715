#pragma once

#include "model/block_ops.h"
#include "model/cpu_blocks.h"

// The blocks of a layer that take each row by itself: dense, experts, or both, and the token gate.
namespace tidepool {

void size_feed_forward(const Model& model, const Layer& layer, size_t rows, Activations::Sizes& sizes);

// Whether feed_forward() reads more of a row than its residual stream, and so cannot run on selected rows.
inline bool needs_all_rows(const Layer& layer) { return layer.parallel || layer.token_gate; }

// Adds the results of layer `index` to `residual`, which is [rows][hidden]. If `cpu` is given, it runs the dense block.
void feed_forward(const BlockOps& ops, int index, float* residual, int rows, CpuBlocks* cpu = nullptr);

}  // namespace tidepool
