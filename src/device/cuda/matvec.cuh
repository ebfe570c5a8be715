#pragma once

#include "device/cuda/matrix.cuh"

namespace tidepool::cuda {

// The product with one row. Launches nothing and returns false if the row does not fit in shared memory, or the two
// parts of a gated matrix differ in type.
bool try_single_row(const Context& context, const MatmulArgs& args);

// The workspace of a product with a few rows. A pass is the rows that share one reading of the weights.
struct FewRows {
  FewRows(std::byte* workspace, int rows, int input_count, int matrix_rows);

  int passes;
  int pass_rows;
  int stages;  // of kStageColumns
  int most_blocks;
  // [pass][stages * kStageColumns / 8][pass_rows]. Entry i of a slice's 16 holds pair i of each of its four groups.
  uint4* inputs;
  int* arrivals;    // [most_blocks]; they must start at zero
  float* partials;  // [most_blocks][2][pass_rows][kBandRows]
  size_t bytes;

  static constexpr int kStageColumns = 2 * kSliceColumns;
};

// The product with a few rows, straight from packed weights.
void matvec(const Context& context, const MatmulArgs& args, const FewRows& work);

// No other thread adds to `out`; the atomic only saves waiting for a load.
__device__ inline void store_output(float* out, float value, bool accumulate) {
  if (accumulate)
    atomicAdd(out, value);
  else
    *out = value;
}

}  // namespace tidepool::cuda
