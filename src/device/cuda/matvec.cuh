#pragma once

#include "device/cuda/matrix.cuh"

namespace tidepool::cuda {

// The input rows that share one reading of the weights.
constexpr int matvec_pass_rows(int rows) { return rows <= 8 ? 8 : rows <= 16 ? 16 : 32; }

// The product with a few rows, straight from packed weights. `inputs` is [pass][run][matvec_pass_rows][kQuadLanes].
void matvec(const Context& context, const MatmulArgs& args, const uint4* inputs);

}  // namespace tidepool::cuda
