#pragma once

#include <optional>

#include "device/cuda/matmul/matrix.cuh"
#include "device/cuda/matmul/short_inputs.cuh"
#include "device/cuda/rows/activations.cuh"

// A block's part in the product with one row, which is most of a decode step. It rounds the input once, into shared
// memory, and each of its warps then streams through one contiguous stretch of weights.
namespace tidepool::cuda {

inline constexpr int kRowWarps = 24;
inline constexpr int kRowThreads = kRowWarps * kWarpSize;

using TileSums = float[kTileRows];

struct RowProduct {
  // How a part is divided among its blocks. Those of a gated matrix take the same tiles of both parts.
  struct Division {
    StepShape shape;
    int steps;   // of a tile
    int tiles;   // of a block
    int longer;  // the first blocks, which take one more
  };

  constexpr int blocks() const { return first_block[kMaxMatrixParts]; }
  constexpr int input_slices() const { return padded_inputs(matrix.inputs) / kSliceColumns; }
  // The input's slices, a sum of squares for each warp, a codebook, then the slots.
  constexpr size_t shared_bytes() const {
    return input_slices() * sizeof(InputSlice) + (kRowWarps + codebook_points) * sizeof(float) +
           slots * sizeof(TileSums);
  }

  PackedParts matrix;
  MatmulArgs args;
  int first_block[kMaxMatrixParts + 1];
  Division divisions[kMaxMatrixParts];
  int codebook_points;  // of the largest
  int slots;
  bool usual;  // all its types are
};

// Nothing if the row does not fit in shared memory, or the two parts of a gated matrix differ in type.
std::optional<RowProduct> plan_row_product(const Context& context, const MatmulArgs& args);
void launch_row_product(const Context& context, const RowProduct& product);

// A block's steps, tile after tile, go in equal shares to a team of warps. A gated matrix has a team for each part.
struct BlockWork {
  __device__ BlockWork(const RowProduct& product, int block) {
#pragma unroll
    for (int i = 1; i < kMaxMatrixParts; ++i) part += block >= product.first_block[i] ? 1 : 0;
    const RowProduct::Division& division = product.divisions[part];
    block -= product.first_block[part];
    first_tile = block * division.tiles + min(block, division.longer);
    tiles = division.tiles + (block < division.longer ? 1 : 0);
    steps = division.steps;
    team_warps = product.matrix.gated ? kRowWarps / 2 : kRowWarps;
    share = product.matrix.gated ? ceil_div(tiles * steps, kRowWarps / 2) : ceil_div(tiles * steps, kRowWarps);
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

// A warp's first step, loaded before the input is there and before the code branches on the type.
inline constexpr int kEarlyFours = 8;
using EarlyStep = StepWords<kEarlyFours>;

// Past the row's end, where all weights are zero, it repeats the last run.
__device__ inline void load_run(const float* row, int inputs, int run, float (&values)[kRunColumns]) {
#pragma unroll
  for (int i = 0; i < kRunColumns; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(row + min(run * kRunColumns, inputs - kRunColumns) + i);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

template <int kBatch>
__device__ void round_plain_input(const MatmulArgs& args, int inputs, int warp, InputSlice* slices) {
  const int runs = padded_inputs(inputs) / kRunColumns;
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int first = warp * kWarpSize; first < runs; first += kBatch * kRowThreads) {
    float values[kBatch][kRunColumns];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load_run(args.in, inputs, first + i * kRowThreads + lane_index(), values[i]);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kRowThreads < runs) round_run(values[i], first + i * kRowThreads + lane_index(), runs, slices);
    }
  }
}

// Applies the norm's weights. Returns the warp's sum of squares, by which the outputs are scaled.
__device__ inline float round_normed_input(const MatmulArgs& args, int inputs, int warp, InputSlice* slices) {
  const int runs = padded_inputs(inputs) / kRunColumns;
  float squares = 0;
#pragma unroll 1
  for (int first = warp * kWarpSize; first < runs; first += kRowThreads) {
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
__device__ void multiply_stretch(Step<kType> next, const EarlyStep& early, Stretch stretch, const InputSlice* slices,
                                 uint32_t* codebook) {
  constexpr WeightLayout kLayout = layout_of(kType);
  constexpr bool kAhead = kLayout.scaling != Scaling::none;
  if constexpr (is_lattice(kType)) {  // lanes look up scattered points, which only shared memory serves quickly
    for (int i = threadIdx.x; i < Codebook<kType>::kPoints; i += kRowThreads) codebook[i] = next.codebook[i];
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

// No other thread adds to `out`; the atomic only saves waiting for a load.
__device__ inline void store_output(float* out, float value, bool accumulate) {
  if (accumulate)
    atomicAdd(out, value);
  else
    *out = value;
}

// By kRowThreads threads, which all call await_others() once, before they read the input. With all types the code
// spills registers.
template <bool kOnlyUsual, int kRunsInFlight, typename Await>
__device__ __forceinline__ void multiply_row(const RowProduct& product, int block, InputSlice* slices,
                                             const Await& await_others) {
  const PackedParts& matrix = product.matrix;
  const MatmulArgs& args = product.args;
  auto* warp_squares = reinterpret_cast<float*>(slices + product.input_slices());
  auto* codebook = reinterpret_cast<uint32_t*>(warp_squares + kRowWarps);
  auto* slots = reinterpret_cast<TileSums*>(codebook + product.codebook_points);

  const BlockWork work(product, block);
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
  await_others();

  if (args.norm == nullptr) {
    round_plain_input<kRunsInFlight>(args, matrix.inputs, warp, slices);
  } else {
    const float squares = round_normed_input(args, matrix.inputs, warp, slices);
    if (lane_index() == 0) warp_squares[warp] = squares;
  }
  __syncthreads();
  with_step<kOnlyUsual>(part.type, [&](auto step) { multiply_stretch(step, early, stretch, slices, codebook); });
  float scale = 1;
  if (args.norm != nullptr)
    scale = rsqrtf(warp_sum(lane_index() < kRowWarps ? warp_squares[lane_index()] : 0) / matrix.inputs + args.epsilon);
  __syncthreads();

  const int rows = min(work.tiles * kTileRows, part.rows - work.first_tile * kTileRows);
  for (int row = threadIdx.x; row < rows; row += kRowThreads) {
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

}  // namespace tidepool::cuda
