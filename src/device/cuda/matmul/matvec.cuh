#pragma once

#include "device/cuda/matmul/matrix.cuh"
#include "device/cuda/matmul/tile_product.cuh"

namespace tidepool::cuda {

inline constexpr int kMaxPassRows = 64;

// The workspace of a product with a few rows. A pass is the rows that share one reading of the weights.
struct FewRows {
  FewRows(std::byte* workspace, int rows, int input_count, int matrix_rows);

  int passes;
  int pass_rows;
  int stages;          // of kStageColumns
  uint4* inputs;       // [pass][stages * kStageEntries][pass_rows], each row over its scale
  float* scales;       // [rows]
  float* magnitudes;   // [rows][2 * stages]: of each slice, where a gated product hands the inputs over
  size_t input_bytes;  // of those three, which come first
  float* pieces;       // [blocks + bands][pass_rows][kBandRows]
  size_t bytes;
};

// The product with a few rows, straight from packed weights, in two parts. A gated matrix's outputs may become the
// inputs of the `next` product, in place of going to args.out.
void prepare_inputs(const Context& context, const MatmulArgs& args, const FewRows& work);
void matvec(const Context& context, const MatmulArgs& args, const FewRows& work, const FewRows* next = nullptr);

}  // namespace tidepool::cuda
