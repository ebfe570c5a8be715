#pragma once

#include <optional>

#include "device/cuda/matmul/matrix.cuh"
#include "device/cuda/matmul/short_inputs.cuh"
#include "device/cuda/rows/activations.cuh"

// A block's part in the product with up to three rows, which is most of a decode step. It rounds them once, into shared
// memory, and each of its warps then streams through one contiguous stretch of weights.
namespace tidepool::cuda {

inline constexpr int kRowWarps = 24;
inline constexpr int kRowThreads = kRowWarps * kWarpSize;

inline constexpr int kMaxProductRows = 3;  // with four, matvec.cuh is quicker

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
  // For each row its slices, a sum of squares for each warp and the slots; then a codebook.
  constexpr size_t shared_bytes() const {
    return args.rows * (input_slices() * sizeof(InputSlice) + kRowWarps * sizeof(float) + slots * sizeof(TileSums)) +
           codebook_points * sizeof(uint32_t);
  }

  PackedParts matrix;
  MatmulArgs args;
  int first_block[kMaxMatrixParts + 1];
  Division divisions[kMaxMatrixParts];
  int codebook_points;  // of the largest
  int slots;
  bool usual;  // all its types are
};

// Nothing if the rows are too many or do not fit in shared memory, or the two parts of a gated matrix differ in type.
// Unusual types take only one row.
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

  // `slots` begins with those of one input row, which lie kRows apart.
  template <int kRows>
  __device__ float total(const TileSums* slots, int team, unsigned row) const {
    const unsigned tile = row / kTileRows;
    float sum = 0;
#pragma unroll 1
    for (unsigned member = tile * steps / share; member * share < (tile + 1) * steps; ++member)
      sum += slots[slot(team, member, tile) * kRows][row % kTileRows];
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
  TileSums* slots;  // [tiles that it touches][input rows]
};

// A warp's first step, loaded before the input is there and before the code branches on the type. With several rows
// the registers hold only that of a quantised type.
constexpr int early_fours(int rows) { return rows == 1 ? 8 : 6; }

// Past the row's end, where all weights are zero, it repeats the last run.
__device__ inline void load_run(const float* row, int inputs, int run, float (&values)[kRunColumns]) {
#pragma unroll
  for (int i = 0; i < kRunColumns; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(row + min(run * kRunColumns, inputs - kRunColumns) + i);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

// Each thread has kBatch runs of every row in flight.
template <int kRows, int kBatch>
__device__ void round_plain_input(const MatmulArgs& args, int inputs, int warp, InputSlice* slices) {
  const int runs = padded_inputs(inputs) / kRunColumns;
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int first = warp * kWarpSize; first < runs; first += kBatch * kRowThreads) {
    const auto run = [&](int i) { return first + i / kRows * kRowThreads; };
    float values[kBatch * kRows][kRunColumns];
#pragma unroll
    for (int i = 0; i < kBatch * kRows; ++i)
      load_run(args.in + i % kRows * inputs, inputs, run(i) + lane_index(), values[i]);
#pragma unroll
    for (int i = 0; i < kBatch * kRows; ++i) {
      if (run(i) < runs) round_run<kRows>(values[i], run(i) + lane_index(), runs, slices + i % kRows);
    }
  }
}

// Applies the norm's weights, and leaves the warp's sums of squares, by which the outputs are scaled.
template <int kRows>
__device__ void round_normed_input(const MatmulArgs& args, int inputs, int warp, InputSlice* slices,
                                   float (*warp_squares)[kRowWarps]) {
  const int runs = padded_inputs(inputs) / kRunColumns;
  float squares[kRows] = {};
#pragma unroll 1
  for (int first = warp * kWarpSize; first < runs; first += kRowThreads) {
    const int run = first + lane_index();
    float gains[kRunColumns];
    float values[kRows][kRunColumns];
    load_run(args.norm, inputs, run, gains);
    wait_for_earlier_kernels();
#pragma unroll
    for (int row = 0; row < kRows; ++row) load_run(args.in + row * inputs, inputs, run, values[row]);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      for (int i = 0; i < kRunColumns; ++i) {
        if (run * kRunColumns < inputs) squares[row] += values[row][i] * values[row][i];
        values[row][i] *= gains[i];
      }
      round_run<kRows>(values[row], run, runs, slices + row);
    }
  }
  wait_for_earlier_kernels();  // for warps that had no run
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float sum = warp_sum(squares[row]);
    if (lane_index() == 0) warp_squares[row][warp] = sum;
  }
}

// Quantised steps are loaded one ahead, if two fit in the registers. The copy makes the warp wait for one load before
// it starts the next, which it must: the compiler tracks them together, so waiting afterwards would wait for both.
template <int kRows, TensorType kType, int kEarlyFours>
__device__ void multiply_stretch(Step<kType> next, const StepWords<kEarlyFours>& early, Stretch stretch,
                                 const InputSlice* slices, uint32_t* codebook) {
  constexpr WeightLayout kLayout = layout_of(kType);
  constexpr bool kAhead = kLayout.scaling != Scaling::none && (kRows == 1 || Step<kType>::kFours <= 4);
  if constexpr (is_lattice(kType)) {  // lanes look up scattered points, which only shared memory serves quickly
    for (int i = threadIdx.x; i < Codebook<kType>::kPoints; i += kRowThreads) codebook[i] = next.codebook[i];
    next.codebook = codebook;
    __syncthreads();
  }
  if constexpr (Step<kType>::kFours <= kEarlyFours)
    next.assign(early);
  else if (stretch.steps > 0)
    next.load(stretch.weights);

  float sums[kRows][2] = {};
  int index = stretch.first_step;
#pragma unroll 1
  for (int left = stretch.steps; left > 0; --left) {
    const Step<kType> step = next;
    stretch.weights += kLayout.step_bytes();
    if (kAhead && left > 1) next.load(stretch.weights);
    add_step(step, slices + index * kLayout.slices() * kRows, sums);
    if (!kAhead && left > 1) next.load(stretch.weights);
    if (++index < stretch.tile_steps && left > 1) continue;
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const float sum = warp_sum<kQuadLanes>(sums[i / 2][i % 2]);
      if (quad_lane() == 0) stretch.slots[i / 2][i % 2 * kQuads + quad_index()] = sum;
      sums[i / 2][i % 2] = 0;
    }
    stretch.slots += kRows;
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
template <int kRows, bool kOnlyUsual, int kRunsInFlight, typename Await>
__device__ __forceinline__ void multiply_rows(const RowProduct& product, int block, InputSlice* slices,
                                              const Await& await_others) {
  const PackedParts& matrix = product.matrix;
  const MatmulArgs& args = product.args;
  auto* warp_squares = reinterpret_cast<float(*)[kRowWarps]>(slices + product.input_slices() * kRows);
  auto* slots = reinterpret_cast<TileSums*>(warp_squares + kRows);
  auto* codebook = reinterpret_cast<uint32_t*>(slots + product.slots * kRows);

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
      static_cast<int>(first % work.steps), work.steps, slots + work.slot(team, member, first / work.steps) * kRows};
  StepWords<early_fours(kRows)> early{};
  if (stretch.steps > 0 && shape.lane_words / 4 <= early_fours(kRows)) early.load(shape, stretch.weights);
  await_others();

  if (args.norm == nullptr)
    round_plain_input<kRows, kRunsInFlight>(args, matrix.inputs, warp, slices);
  else
    round_normed_input<kRows>(args, matrix.inputs, warp, slices, warp_squares);
  __syncthreads();
  with_step<kOnlyUsual>(part.type, [&](auto step) { multiply_stretch<kRows>(step, early, stretch, slices, codebook); });

  // Each input row is finished by its own warps.
  const int input = warp % kRows;
  float scale = 1;
  if (args.norm != nullptr) {
    const float squares = warp_sum(lane_index() < kRowWarps ? warp_squares[input][lane_index()] : 0);
    scale = rsqrtf(squares / matrix.inputs + args.epsilon);
  }
  __syncthreads();
  const int rows = min(work.tiles * kTileRows, part.rows - work.first_tile * kTileRows);
  for (int row = warp / kRows * kWarpSize + lane_index(); row < rows; row += kRowThreads / kRows) {
    const int output = part.first_row + work.first_tile * kTileRows + row;
    const auto result = [&](int of_team) {
      return work.total<kRows>(slots + input, of_team, row) * scale +
             (args.bias == nullptr ? 0 : args.bias[of_team * matrix.outputs + output]);
    };
    const float value = result(0);
    store_output(args.out + input * matrix.outputs + output,
                 matrix.gated ? activate(matrix.activation, value) * result(1) : value, args.accumulate);
  }
}

}  // namespace tidepool::cuda
