#include <algorithm>

#include "device/cuda/activations.cuh"
#include "device/cuda/matvec.cuh"
#include "device/cuda/short_inputs.cuh"

// The product with one row, which is most of a decode step. There is one block per SM. It rounds the input once, into
// shared memory, and each of its warps then streams through one contiguous stretch of weights.
namespace tidepool::cuda {
namespace {

// No other thread adds to `out`; the atomic only saves waiting for a load.
__device__ void store_output(float* out, float value, bool accumulate) {
  if (accumulate)
    atomicAdd(out, value);
  else
    *out = value;
}

constexpr int kWarps = 24;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMaxBlockTiles = 128;  // on average; bounds the shared memory for sums

using TileSums = float[kTileRows];

// A warp's first step, loaded before the input is there and before the code branches on the type.
constexpr int kEarlyFours = 8;
using EarlyStep = StepWords<kEarlyFours>;

// How a part is divided among its blocks. Those of a gated matrix take the same tiles of both parts.
struct Division {
  StepShape shape;
  int steps;   // of a tile
  int tiles;   // of a block
  int longer;  // the first blocks, which take one more
};

struct Product {
  PackedParts matrix;
  MatmulArgs args;
  int first_block[kMaxMatrixParts + 1];
  Division divisions[kMaxMatrixParts];
  int codebook_points;  // of the largest
};

// A block's steps, tile after tile, go in equal shares to a team of warps. A gated matrix has a team for each part.
struct BlockWork {
  __device__ explicit BlockWork(const Product& product) {
#pragma unroll
    for (int i = 1; i < kMaxMatrixParts; ++i) part += blockIdx.x >= product.first_block[i] ? 1 : 0;
    const Division& division = product.divisions[part];
    const int block = blockIdx.x - product.first_block[part];
    first_tile = block * division.tiles + min(block, division.longer);
    tiles = division.tiles + (block < division.longer ? 1 : 0);
    steps = division.steps;
    team_warps = product.matrix.gated ? kWarps / 2 : kWarps;
    share = product.matrix.gated ? ceil_div(tiles * steps, kWarps / 2) : ceil_div(tiles * steps, kWarps);
  }

  // Where a member of a team leaves its sums for a tile. No two pairs that meet have the same member + tile.
  __device__ int slot(int team, int member, int tile) const { return team * (team_warps + tiles) + member + tile; }

  __device__ float total(const TileSums* slots, int team, unsigned row) const {
    const unsigned tile = row / kTileRows;
    float sum = 0;
#pragma unroll 1
    for (unsigned member = tile * steps / share; member * share < (tile + 1) * steps; ++member)
      sum += slots[slot(team, member, tile)][row % kTileRows];
    return sum;
  }

  int part = 0;
  int first_tile;
  int tiles;
  int steps;  // of a tile
  int team_warps;
  unsigned share;
};

// A warp's share.
struct Stretch {
  const std::byte* weights;
  int steps;       // none if not above zero
  int first_step;  // within its first tile
  int tile_steps;
  TileSums* slots;  // one for each tile that it touches
};

// Past the row's end, where all weights are zero, it repeats the last run.
__device__ void load_run(const float* row, int inputs, int run, float (&values)[kRunColumns]) {
#pragma unroll
  for (int i = 0; i < kRunColumns; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(row + min(run * kRunColumns, inputs - kRunColumns) + i);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

__device__ void round_plain_input(const MatmulArgs& args, int inputs, int warp, InputSlice* slices) {
  constexpr int kBatch = 3;  // runs in flight
  const int runs = padded_inputs(inputs) / kRunColumns;
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int first = warp * kWarpSize; first < runs; first += kBatch * kThreads) {
    float values[kBatch][kRunColumns];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load_run(args.in, inputs, first + i * kThreads + lane_index(), values[i]);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < runs) round_run(values[i], first + i * kThreads + lane_index(), runs, slices);
    }
  }
}

// Applies the norm's weights. Returns the warp's sum of squares, by which the outputs are scaled.
__device__ float round_normed_input(const MatmulArgs& args, int inputs, int warp, InputSlice* slices) {
  const int runs = padded_inputs(inputs) / kRunColumns;
  float squares = 0;
#pragma unroll 1
  for (int first = warp * kWarpSize; first < runs; first += kThreads) {
    float gains[kRunColumns];
    float values[kRunColumns];
    load_run(args.norm, inputs, first + lane_index(), gains);
    wait_for_earlier_kernels();
    load_run(args.in, inputs, first + lane_index(), values);
    for (int i = 0; i < kRunColumns; ++i) {
      if ((first + lane_index()) * kRunColumns < inputs) squares += values[i] * values[i];
      values[i] *= gains[i];
    }
    round_run(values, first + lane_index(), runs, slices);
  }
  wait_for_earlier_kernels();  // for warps that had no run
  return warp_sum(squares);
}

// Quantised steps are loaded one ahead. The copy makes the warp wait for one load before it starts the next, which it
// must: the compiler tracks them together, so waiting afterwards would be waiting for both.
template <TensorType kType>
__device__ void multiply(Step<kType> next, const EarlyStep& early, Stretch stretch, const InputSlice* slices,
                         uint32_t* codebook) {
  constexpr WeightLayout kLayout = layout_of(kType);
  constexpr bool kAhead = kLayout.scaling != Scaling::none;
  if constexpr (is_lattice(kType)) {  // lanes look up scattered points, which only shared memory serves quickly
    for (int i = threadIdx.x; i < Codebook<kType>::kPoints; i += kThreads) codebook[i] = next.codebook[i];
    next.codebook = codebook;
    __syncthreads();
  }
  if constexpr (Step<kType>::kFours <= kEarlyFours)
    next.assign(early);
  else if (stretch.steps > 0)
    next.load(stretch.weights);

  float sums[2] = {};
  int index = stretch.first_step;
#pragma unroll 1
  for (int left = stretch.steps; left > 0; --left) {
    const Step<kType> step = next;
    stretch.weights += kLayout.step_bytes();
    if (kAhead && left > 1) next.load(stretch.weights);
    add_step(step, slices + index * kLayout.slices(), sums);
    if (!kAhead && left > 1) next.load(stretch.weights);
    if (++index < stretch.tile_steps && left > 1) continue;
    for (int side = 0; side < 2; ++side) {
      const float sum = warp_sum<kQuadLanes>(sums[side]);
      if (quad_lane() == 0) (*stretch.slots)[side * kQuads + quad_index()] = sum;
      sums[side] = 0;
    }
    ++stretch.slots;
    index = 0;
  }
}

// Shared memory holds the input's slices, a sum of squares for each warp, a codebook, then the slots.
template <bool kOnlyUsual>
__global__ void __launch_bounds__(kThreads, 1) single_row_kernel(const __grid_constant__ Product product) {
  extern __shared__ InputSlice slices[];
  let_next_kernel_start();
  const PackedParts& matrix = product.matrix;
  const MatmulArgs& args = product.args;
  auto* warp_squares = reinterpret_cast<float*>(slices + padded_inputs(matrix.inputs) / kSliceColumns);
  auto* codebook = reinterpret_cast<uint32_t*>(warp_squares + kWarps);
  auto* slots = reinterpret_cast<TileSums*>(codebook + product.codebook_points);

  const BlockWork work(product);
  const PackedPart& part = matrix.parts[work.part];
  const StepShape shape = product.divisions[work.part].shape;
  const int warp = shuffle(warp_index(), 0);  // tells the compiler that all lanes agree
  const int team = warp >= work.team_warps ? 1 : 0;
  const int member = warp - team * work.team_warps;
  const unsigned first = member * work.share;
  const Stretch stretch{
      matrix.parts[work.part + team].data + (static_cast<size_t>(work.first_tile) * work.steps + first) * shape.bytes(),
      min(static_cast<int>(work.share), work.tiles * work.steps - static_cast<int>(first)),
      static_cast<int>(first % work.steps), work.steps, slots + work.slot(team, member, first / work.steps)};
  EarlyStep early{};
  if (stretch.steps > 0 && shape.lane_words / 4 <= kEarlyFours) early.load(shape, stretch.weights);

  if (args.norm == nullptr) {
    round_plain_input(args, matrix.inputs, warp, slices);
  } else {
    const float squares = round_normed_input(args, matrix.inputs, warp, slices);
    if (lane_index() == 0) warp_squares[warp] = squares;
  }
  __syncthreads();
  with_step<kOnlyUsual>(part.type, [&](auto step) { multiply(step, early, stretch, slices, codebook); });
  float scale = 1;
  if (args.norm != nullptr)
    scale = rsqrtf(warp_sum(lane_index() < kWarps ? warp_squares[lane_index()] : 0) / matrix.inputs + args.epsilon);
  __syncthreads();

  const int rows = min(work.tiles * kTileRows, part.rows - work.first_tile * kTileRows);
  for (int row = threadIdx.x; row < rows; row += kThreads) {
    const int output = part.first_row + work.first_tile * kTileRows + row;
    const auto result = [&](int of_team) {
      return work.total(slots, of_team, row) * scale +
             (args.bias == nullptr ? 0 : args.bias[of_team * matrix.outputs + output]);
    };
    const float value = result(0);
    store_output(args.out + output, matrix.gated ? activate(matrix.activation, value) * result(1) : value,
                 args.accumulate);
  }
}

// Hands out blocks one by one, each to the part whose blocks have the most to read. Returns the most tiles of a block.
int divide_parts(int sm_count, Product& product) {
  const PackedParts& matrix = product.matrix;
  const int parts = matrix.gated ? 1 : matrix.count;
  int blocks[kMaxMatrixParts] = {};
  std::fill_n(blocks, parts, 1);
  const auto block_tiles = [&](int i) { return ceil_div(matrix.parts[i].tiles(), blocks[i]); };
  const auto need = [&](int i) {
    return block_tiles(i) == 1 ? 0 : block_tiles(i) * layout_of(matrix.parts[i].type).tile_bytes(matrix.inputs);
  };
  const int total = round_up(ceil_div(matrix.tiles(), kMaxBlockTiles), sm_count);
  for (int given = parts; given < total; ++given) {
    int neediest = 0;
    for (int i = 1; i < parts; ++i) neediest = need(i) > need(neediest) ? i : neediest;
    if (need(neediest) > 0) ++blocks[neediest];
  }
  for (int i = 0; i < kMaxMatrixParts; ++i) product.first_block[i + 1] = product.first_block[i] + blocks[i];
  int most = 0;
  for (int i = 0; i < parts; ++i) {
    const WeightLayout layout = layout_of(matrix.parts[i].type);
    const int tiles = matrix.parts[i].tiles();
    product.divisions[i] = {layout.shape(), layout.steps(matrix.inputs), tiles / blocks[i], tiles % blocks[i]};
    most = std::max(most, block_tiles(i));
    if (is_lattice(matrix.parts[i].type))
      product.codebook_points = std::max(product.codebook_points, lattice::grid_of(matrix.parts[i].type).points);
  }
  return matrix.gated ? 2 * most : most;
}

}  // namespace

bool try_single_row(const Context& context, const MatmulArgs& args) {
  Product product{parts_of(args.matrix), args};
  const PackedParts& matrix = product.matrix;
  if (matrix.gated && matrix.parts[0].type != matrix.parts[1].type) return false;
  const int slots = kWarps + divide_parts(context.sm_count(), product);
  const size_t shared_bytes = padded_inputs(matrix.inputs) / kSliceColumns * sizeof(InputSlice) +
                              (kWarps + product.codebook_points) * sizeof(float) + slots * sizeof(TileSums);
  if (shared_bytes > context.max_shared_bytes()) return false;
  // With all types the kernel spills registers.
  const bool usual = std::all_of(matrix.parts, matrix.parts + matrix.count,
                                 [](const PackedPart& part) { return is_usual(part.type); });
  context.launch(usual ? single_row_kernel<true> : single_row_kernel<false>,
                 {product.first_block[kMaxMatrixParts], kThreads, shared_bytes}, product);
  return true;
}

}  // namespace tidepool::cuda
