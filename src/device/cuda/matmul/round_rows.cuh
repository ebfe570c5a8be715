#pragma once

#include "device/cuda/matmul/matrix.cuh"
#include "device/cuda/matmul/panels.cuh"

// The inputs' side of a product with many rows.
namespace tidepool::cuda {

// A block holds a whole row in its registers.
inline constexpr int kMaxRotatedColumns = 32768;

void round_rows(const Context& context, const MatmulArgs& args, Precision precision, const RoundedRows& out);

}  // namespace tidepool::cuda
