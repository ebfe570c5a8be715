#include "device/cuda/matvec.cuh"

#include "device/cuda/activations.cuh"
#include "device/cuda/weight_step.cuh"

// The product with a few rows. Weights are unpacked to f16 in registers as the left operand of mma, whose right one
// holds eight rows.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kMmaRows = 8;  // input rows of one mma

// A block's warps take kWarps / splits tiles, and each tile's steps are divided among `splits` of them.
struct Product {
  PackedParts matrix;
  const uint4* inputs;
  const float* bias;
  float* out;
  int rows;
  int passes;
  int split_bits;
  bool accumulate;
};

struct TilePlace {
  int part;
  int tile;  // may lie past the end of the last part
};

// The tiles of a gated matrix alternate, so that a block holds both halves of its outputs.
__device__ TilePlace place_tile(const PackedParts& matrix, int tile) {
  if (matrix.gated) return {tile % 2, tile / 2};
  int part = 0;
  for (; part + 1 < matrix.count && tile >= matrix.parts[part].tiles(); ++part) tile -= matrix.parts[part].tiles();
  return {part, tile};
}

// `inputs[i]` is this lane's place in the first run of the i-th eight rows.
template <int kMmas, TensorType kType>
__device__ void multiply(Step<kType> step, const Product& product, const std::byte* part, int tile,
                         const uint4* const (&inputs)[kMmas], float (&sums)[kMmas][4]) {
  constexpr int kStepBytes = layout_of(kType).step_bytes();
  constexpr int kRunStride = kMmas * kMmaRows * kQuadLanes;
  const int steps = layout_of(kType).steps(product.matrix.inputs);
  const int split = warp_index() & ((1 << product.split_bits) - 1);
  const int first = steps * split >> product.split_bits;
  const int end = steps * (split + 1) >> product.split_bits;
  const std::byte* weights = part + (static_cast<size_t>(tile) * steps + first) * kStepBytes;

#pragma unroll 1
  for (int index = first; index < end; ++index, weights += kStepBytes) {
    step.load(weights);
#pragma unroll
    for (int run = 0; run < step.kRuns; ++run) {
      const uint4 upper = step.halves(run, 0);
      const uint4 lower = step.halves(run, 1);
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        const uint4 x = (inputs[i] + index * (step.kRuns * kRunStride))[run * kRunStride];
        mma(sums[i], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
        mma(sums[i], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
      }
    }
  }
}

template <int kMmas>
__global__ void __launch_bounds__(kWarps* kWarpSize, kMmas < 4 ? 3 : 2)
    matvec_kernel(const __grid_constant__ Product product) {
  constexpr int kPassRows = kMmas * kMmaRows;
  __shared__ float partial[kWarps][kPassRows][kTileRows + 4];  // padded against bank conflicts
  let_next_kernel_start();

  // The passes over a tile are neighbours, so that all but one find its weights in L2.
  const PackedParts& matrix = product.matrix;
  const int first_row = kMmas < 4 ? 0 : blockIdx.x % product.passes * kPassRows;
  const int rows = min(product.rows - first_row, kPassRows);
  const int tiles = kWarps >> product.split_bits;
  const int first_tile = (kMmas < 4 ? blockIdx.x : blockIdx.x / product.passes) * tiles;

  float sums[kMmas][4] = {};
  const uint4* inputs[kMmas];
#pragma unroll
  for (int i = 0; i < kMmas; ++i) {
    inputs[i] = product.inputs + first_row * (padded_inputs(matrix.inputs) / kRunColumns) +
                min(i * kMmaRows + quad_index(), rows - 1) * kQuadLanes + quad_lane();
  }
  const TilePlace own = place_tile(matrix, first_tile + (warp_index() >> product.split_bits));
  wait_for_earlier_kernels();
  if (const PackedPart& part = matrix.parts[own.part]; own.tile < part.tiles())
    with_step(part.type, [&](auto step) { multiply(step, product, part.data, own.tile, inputs, sums); });

#pragma unroll
  for (int i = 0; i < kMmas; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      partial[warp_index()][i * kMmaRows + 2 * quad_lane() + j % 2][j / 2 * kQuads + quad_index()] = sums[i][j];
  }
  __syncthreads();

  const int lane = threadIdx.x % kTileRows;
  for (int item = threadIdx.x / kTileRows; item < rows * tiles; item += kWarps * kWarpSize / kTileRows) {
    const int slot = item & (tiles - 1);
    const int row = (item << product.split_bits) / kWarps;
    const TilePlace place = place_tile(matrix, first_tile + slot);
    const PackedPart& part = matrix.parts[place.part];
    if (place.tile * kTileRows + lane >= part.rows || (matrix.gated && place.part == 1)) continue;
    const int output = part.first_row + place.tile * kTileRows + lane;
    const auto total = [&](int tile_slot, int matrix_row) {
      float sum = product.bias == nullptr ? 0 : product.bias[matrix_row];
      for (int warp = tile_slot << product.split_bits; warp < (tile_slot + 1) << product.split_bits; ++warp)
        sum += partial[warp][row][lane];
      return sum;
    };
    float value = total(slot, output);
    if (matrix.gated) value = silu(value) * total(slot + 1, matrix.outputs + output);
    store_output(product.out + static_cast<size_t>(first_row + row) * matrix.outputs + output, value,
                 product.accumulate);
  }
}

// Splits tiles until they fill the card twice, which evens out the last wave.
int choose_split_bits(const Context& context, const PackedParts& matrix, int tiles) {
  const int most = matrix.gated ? 2 : 3;
  int bits = 0;
  while (bits < most && tiles << bits < 6 * kWarps * context.sm_count()) ++bits;
  return bits;
}

}  // namespace

void matvec(const Context& context, const MatmulArgs& args, const uint4* inputs) {
  const PackedParts& matrix = parts_of(args.matrix);
  const int tiles = matrix.tiles();
  const int pass_rows = matvec_pass_rows(args.rows);
  const int passes = ceil_div(args.rows, pass_rows);
  const int split_bits = choose_split_bits(context, matrix, tiles * passes);
  const auto kernel = pass_rows == 8 ? matvec_kernel<1> : pass_rows == 16 ? matvec_kernel<2> : matvec_kernel<4>;
  context.launch(kernel, {ceil_div(tiles, kWarps >> split_bits) * passes, kWarps * kWarpSize},
                 Product{matrix, inputs, args.bias, args.out, args.rows, passes, split_bits, args.accumulate});
}

}  // namespace tidepool::cuda
