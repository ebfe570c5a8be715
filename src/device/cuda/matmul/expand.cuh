#pragma once

#include "device/cuda/matmul/matrix.cuh"
#include "device/cuda/matmul/panels.cuh"

// The weights' side of a product with many rows.
namespace tidepool::cuda {

// Fills in a matrix's column factors and row magnitudes.
void measure_rotation(const Context& context, const PackedParts& matrix);

void expand_weights(const Context& context, const MatmulArgs& args, Precision precision, const Slab& slab);

}  // namespace tidepool::cuda
