#pragma once

#include "device/cuda/matmul/matrix.cuh"

// The product with many rows. The inputs are rounded once, the weights are expanded a slab at a time, and one kernel
// multiplies the two and applies the bias, the gate and the residual.
namespace tidepool::cuda {

// It grows with the rows.
size_t gemm_workspace_bytes(const MatrixSource& matrix, int rows, Precision precision);

void gemm(const Context& context, const MatmulArgs& args);

}  // namespace tidepool::cuda
