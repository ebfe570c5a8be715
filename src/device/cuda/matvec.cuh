#pragma once

#include "device/cuda/matrix.cuh"

namespace tidepool::cuda {

// The product with one row. Launches nothing and returns false if the row does not fit in shared memory, or the two
// parts of a gated matrix differ in type.
bool try_single_row(const Context& context, const MatmulArgs& args);

// The input rows that share one reading of the weights.
constexpr int matvec_pass_rows(int rows) { return rows <= 8 ? 8 : rows <= 16 ? 16 : 32; }

// The product with a few rows, straight from packed weights. `inputs` is [pass][run][matvec_pass_rows][kQuadLanes].
void matvec(const Context& context, const MatmulArgs& args, const uint4* inputs);

// No other thread adds to `out`; the atomic only saves waiting for a load.
__device__ inline void store_output(float* out, float value, bool accumulate) {
  if (accumulate)
    atomicAdd(out, value);
  else
    *out = value;
}

}  // namespace tidepool::cuda
