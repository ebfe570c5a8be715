#pragma once

#include "device/cuda/matmul/panels.cuh"
#include "device/cuda/rows/activations.cuh"

// How a product with many rows is divided, and how its sums become outputs. A tile is a block of inputs times a block
// of weights.
namespace tidepool::cuda {

// The threads that multiply. Each also brings the terms of one row of weights.
inline constexpr int kGemmThreads = WeightPanels::kRows;

struct Gemm {
  struct Tile {
    int input_block;
    int weight_block;
  };

  constexpr int tiles() const { return input_blocks * weight_blocks; }

  // Tiles that run together cover a patch, and so share their operands in L2.
  __device__ Tile tile(int number) const {
    constexpr int kPatchBlocks = 16;  // of inputs
    const int first = number / (kPatchBlocks * weight_blocks) * kPatchBlocks;
    const int blocks = min(input_blocks - first, kPatchBlocks);
    number -= first * weight_blocks;
    return {first + number % blocks, number / blocks};
  }

  RoundedRows inputs;
  Slab slab;
  int rows;
  int input_blocks;
  int weight_blocks;
  bool gated;
  Activation activation;
  bool accumulate;
  float* out;
  int outputs;  // of a row
  int cluster;  // so many blocks share each copy of weights
};

// Four neighbouring outputs, of which `count` exist. No other thread adds to them; the atomics only save a load.
__device__ inline void store_four(const Gemm& gemm, float* out, const float (&values)[4], int count) {
  if (count >= 4 && gemm.outputs % 4 == 0) {
    const float4 four{values[0], values[1], values[2], values[3]};
    if (gemm.accumulate)
      add_four(reinterpret_cast<float4*>(out), four);
    else
      *reinterpret_cast<float4*>(out) = four;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) out[i] = values[i] + (gemm.accumulate ? out[i] : 0);
  }
}

// By a warp, for 16 rows of inputs and 8 * kMmas rows of the slab, which `terms` begins with.
template <typename Sum, int kMmas>
__device__ __forceinline__ void store_outputs(const Gemm& gemm, const Sum (&sums)[kMmas][4], int first_row,
                                              int first_slab_row, const OutputTerms* terms) {
  const int rows[] = {first_row + quad_index(), first_row + kQuads + quad_index()};
  const float scales[] = {gemm.inputs.scales[min(rows[0], gemm.rows - 1)],
                          gemm.inputs.scales[min(rows[1], gemm.rows - 1)]};
  // Output i of this lane's four in a tile.
  const auto value = [&](int tile, int side, int i) {
    const OutputTerms own = terms[tile * kTileRows + i / 2 * 8 + 2 * quad_lane() + i % 2];
    return fmaf(static_cast<float>(sums[2 * tile + i / 2][2 * side + i % 2]) * scales[side], own.scale, own.bias);
  };
  const auto store = [&](int first_output, const auto& result) {
    const int output = first_output + 4 * quad_lane();
    const float values[2][4] = {{result(0, 0), result(0, 1), result(0, 2), result(0, 3)},
                                {result(1, 0), result(1, 1), result(1, 2), result(1, 3)}};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float* out = gemm.out + static_cast<size_t>(rows[side]) * gemm.outputs + gemm.slab.first + output;
      if (rows[side] < gemm.rows) store_four(gemm, out, values[side], gemm.slab.count - output);
    }
  };
  if (gemm.gated) {
#pragma unroll
    for (int tile = 0; tile < kMmas / 2; tile += 2) {
      store((first_slab_row + tile * kTileRows) / 2, [&](int side, int i) {
        return activate(gemm.activation, value(tile, side, i)) * value(tile + 1, side, i);
      });
    }
  } else {
#pragma unroll
    for (int tile = 0; tile < kMmas / 2; ++tile)
      store(first_slab_row + tile * kTileRows, [&](int side, int i) { return value(tile, side, i); });
  }
}

}  // namespace tidepool::cuda
