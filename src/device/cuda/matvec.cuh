#pragma once

#include "device/cuda/matrix.cuh"
#include "device/cuda/tile_product.cuh"

namespace tidepool::cuda {

inline constexpr int kMaxPassRows = 64;

// The workspace of a product with a few rows. A pass is the rows that share one reading of the weights.
struct FewRows {
  FewRows(std::byte* workspace, int rows, int input_count, int matrix_rows);

  int passes;
  int pass_rows;
  int stages;     // of kStageColumns
  uint4* inputs;  // [pass][stages * kStageEntries][pass_rows]
  float* pieces;  // [blocks + bands][pass_rows][kBandRows]
  size_t bytes;
};

// The product with a few rows, straight from packed weights, in two parts. A gated matrix's outputs may go to the
// `inputs` of another product's workspace, in place of args.out.
void prepare_inputs(const Context& context, const MatmulArgs& args, const FewRows& work);
void matvec(const Context& context, const MatmulArgs& args, const FewRows& work, uint4* next_inputs = nullptr);

}  // namespace tidepool::cuda
