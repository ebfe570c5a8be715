#include "device/cuda/matmul/expand.cuh"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "device/cuda/matmul/rotation.cuh"
#include "device/cuda/matmul/weight_step.cuh"
#include "device/cuda/runtime/half_range.cuh"

namespace tidepool::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kColumnWarps = 16;
constexpr int kWidestFactorLog2 = 6;  // bounds what a column of zeros does

// A warp's slice of a tile.
struct WeightSlice {
  __device__ __forceinline__ WeightSlice(const PackedPart& part, int inputs, int tile, int slice) {
    with_step(
        part.type, [&]<TensorType kType>(Step<kType> step) __attribute__((always_inline)) {
          constexpr WeightLayout kLayout = layout_of(kType);
          const std::byte* from =
              part.data + tile * kLayout.tile_bytes(inputs) + slice / kLayout.slices() * kLayout.step_bytes();
#pragma unroll
          for (int within = 0; within < kLayout.slices(); ++within) {
            if (within != slice % kLayout.slices()) continue;
            step.load(from);
#pragma unroll
            for (int i = 0; i < kGroupColumns; ++i) {
              const int side = i % 2, column = i - side;
              const float2 pair =
                  step.floats(within * kGroupRuns + column / kRunColumns, side, column % kRunColumns / 2);
              sides[side][column] = pair.x, sides[side][column + 1] = pair.y;
            }
          }
        });
  }

  __device__ __forceinline__ void rotate(const float* column_factors, int slice) {
    const auto* own =
        reinterpret_cast<const float4*>(column_factors + slice * kSliceColumns + quad_lane() * kGroupColumns);
#pragma unroll
    for (int i = 0; i < kGroupColumns; i += 4) {
      const float4 factors = own[i / 4];
#pragma unroll
      for (auto& side : sides)
        side[i] *= factors.x, side[i + 1] *= factors.y, side[i + 2] *= factors.z, side[i + 3] *= factors.w;
    }
#pragma unroll
    for (auto& side : sides) rotate_slice(side);
  }

  float sides[2][kGroupColumns];
};

// Grid: slices. Sums are in a fixed order, so that every start finds the same factors.
__global__ void __launch_bounds__(kColumnWarps* kWarpSize)
    sum_column_squares(const __grid_constant__ PackedParts matrix) {
  __shared__ float of_warps[kColumnWarps][kSliceColumns];
  wait_for_earlier_kernels();
  float squares[kGroupColumns] = {};
  for (int index = 0; index < matrix.count; ++index) {
    for (int tile = warp_index(); tile < matrix.parts[index].tiles(); tile += kColumnWarps) {
      const WeightSlice slice(matrix.parts[index], matrix.inputs, tile, blockIdx.x);
#pragma unroll
      for (int i = 0; i < kGroupColumns; ++i)
        squares[i] += slice.sides[0][i] * slice.sides[0][i] + slice.sides[1][i] * slice.sides[1][i];
    }
  }
#pragma unroll
  for (int i = 0; i < kGroupColumns; ++i) {
    for (int distance = kQuadLanes; distance < kWarpSize; distance *= 2)
      squares[i] += shuffle_xor(squares[i], distance);
    if (quad_index() == 0) of_warps[warp_index()][quad_lane() * kGroupColumns + i] = squares[i];
  }
  __syncthreads();
  if (threadIdx.x >= kSliceColumns) return;
  float total = 0;
  for (const auto& warp : of_warps) total += warp[threadIdx.x];
  matrix.column_factors[blockIdx.x * kSliceColumns + threadIdx.x] = total;
}

// Powers of two, which the inputs' side inverts exactly.
std::vector<float> column_factors(std::vector<float> squares) {
  const double mean = std::accumulate(squares.begin(), squares.end(), 0.0) / static_cast<double>(squares.size());
  std::mt19937 signs;
  for (float& value : squares) {
    const double exponent = value > 0 ? std::log2(mean / value) / 4 : kWidestFactorLog2;
    value = std::ldexp(signs() % 2 == 0 ? 1.0F : -1.0F,
                       std::clamp<int>(std::lround(exponent), -kWidestFactorLog2, kWidestFactorLog2));
  }
  return squares;
}

// A block takes one tile, and each of its warps a slice.
Grid slice_grid(const PackedParts& matrix, int tiles) {
  return {dim3(tiles, ceil_div(padded_inputs(matrix.inputs) / kSliceColumns, kWarps)), kWarps * kWarpSize};
}

// Returns false for warps past the last slice.
__device__ bool find_slice(const PackedParts& matrix, int& slice) {
  slice = blockIdx.y * kWarps + warp_index();
  return slice * kSliceColumns < matrix.inputs;
}

// Of each part, the tiles that have a row in some range, numbered through.
struct TileList {
  TileList(const PackedParts& matrix, int first_output, int outputs) {
    for (int i = 0; i < matrix.count; ++i) {
      const int start = first_output - (matrix.gated ? 0 : matrix.parts[i].first_row);
      const int end = std::min(start + outputs, matrix.parts[i].rows);
      first_tiles[i] = std::max(start, 0) / kTileRows;
      ends[i] = count += std::max(start, 0) < end ? ceil_div(end, kTileRows) - first_tiles[i] : 0;
    }
  }

  // The part, and the tile within it.
  __device__ int2 find(int number) const {
    int part = 0;
    while (number >= ends[part]) ++part;
    return {part, first_tiles[part] + number - (part == 0 ? 0 : ends[part - 1])};
  }

  int first_tiles[kMaxMatrixParts];
  int ends[kMaxMatrixParts];
  int count = 0;
};

__global__ void __launch_bounds__(kWarps* kWarpSize)
    measure_rows(const __grid_constant__ PackedParts matrix, const __grid_constant__ TileList tiles) {
  wait_for_earlier_kernels();
  int index = 0;
  if (!find_slice(matrix, index)) return;
  const auto [part_index, tile] = tiles.find(blockIdx.x);
  const PackedPart& part = matrix.parts[part_index];
  WeightSlice slice(part, matrix.inputs, tile, index);
  slice.rotate(matrix.column_factors, index);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    float largest = 0;
#pragma unroll
    for (const float value : slice.sides[side]) largest = fmaxf(largest, fabsf(value));
    largest = warp_max<kQuadLanes>(largest);
    const int row = tile * kTileRows + side * kQuads + quad_index();
    if (quad_lane() == 0 && row < part.rows) raise_magnitude(matrix.row_magnitudes + part.first_row + row, largest);
  }
}

template <Precision kPrecision>
__global__ void __launch_bounds__(kWarps* kWarpSize, 5)
    expand_kernel(const __grid_constant__ PackedParts matrix, const __grid_constant__ TileList tiles, const float* bias,
                  const Slab slab) {
  constexpr bool kBytes = kPrecision == Precision::int8;
  constexpr int kPieces = kBytes ? 2 : 4;  // entries of a group
  let_next_kernel_start();
  int index = 0;
  if (!find_slice(matrix, index)) return;
  const auto [part_index, tile] = tiles.find(blockIdx.x);
  const PackedPart& part = matrix.parts[part_index];
  WeightSlice slice(part, matrix.inputs, tile, index);
  if (kBytes) slice.rotate(matrix.column_factors, index);
  wait_for_earlier_kernels();  // which may still read the slab
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int own_row = tile * kTileRows + side * kQuads + quad_index();
    const int output = own_row + (matrix.gated ? 0 : part.first_row) - slab.first;
    if (own_row >= part.rows || output < 0 || output >= slab.count) continue;
    const int row = slab_row(output, matrix.gated, part_index);
    const float scale = kBytes ? byte_scale(matrix.row_magnitudes[part.first_row + own_row]) : 1;
    const float inverse = __fdividef(1, scale);
    const auto word = [&](int i) {
      const float* values = slice.sides[side];
      return kBytes ? pack_bytes(values + 4 * i, inverse) : pack_halves(values[2 * i], values[2 * i + 1]);
    };
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      slab.weights.at(row, index * kPieces * kQuadLanes + entry_in_slice(quad_lane(), i)) = {
          word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
    }
    if (index == 0 && quad_lane() == 0)
      slab.terms[row] = {kBytes ? scale / kRotationGain : 1, bias == nullptr ? 0 : bias[part.first_row + own_row]};
  }
}

}  // namespace

void measure_rotation(const Context& context, const PackedParts& matrix) {
  const int columns = padded_inputs(matrix.inputs);
  context.launch(sum_column_squares, {columns / kSliceColumns, kColumnWarps * kWarpSize}, matrix);
  const std::vector<float> factors = column_factors(read_back(context, matrix.column_factors, columns));
  TIDEPOOL_CUDA_CHECK(cudaMemcpyAsync(matrix.column_factors, factors.data(), columns * sizeof(float), cudaMemcpyDefault,
                                      context.stream()));
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(matrix.row_magnitudes, 0, matrix.rows() * sizeof(float), context.stream()));
  const TileList tiles(matrix, 0, matrix.outputs);
  context.launch(measure_rows, slice_grid(matrix, tiles.count), matrix, tiles);
  TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(context.stream()));
}

void expand_weights(const Context& context, const MatmulArgs& args, Precision precision, const Slab& slab) {
  const PackedParts& matrix = parts_of(args.matrix);
  const TileList tiles(matrix, slab.first, slab.count);
  context.launch(precision == Precision::int8 ? expand_kernel<Precision::int8> : expand_kernel<Precision::f16>,
                 slice_grid(matrix, tiles.count), matrix, tiles, args.bias, slab);
}

}  // namespace tidepool::cuda
