#include "device/cuda/matvec.cuh"

#include <algorithm>
#include <cstdlib>

#include "device/cuda/activations.cuh"
#include "device/cuda/warpgroup.cuh"
#include "device/cuda/weight_step.cuh"

// The product with a few rows. Weights are unpacked to f16 in registers as the left operand of tensor products, and the
// inputs pass through shared memory, where a band of eight tiles shares them. The stages of all bands form one line,
// which is cut evenly among the blocks. Whichever block finishes a band's last piece adds its pieces up, in order.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBandRows = kWarps * kTileRows;
constexpr int kMmaRows = 8;  // input rows of one mma
constexpr int kMaxPassRows = 32;
constexpr int kMaxBlocks = 384;
constexpr int kStageEntries = FewRows::kStageColumns / 8;  // for each input row
constexpr int kRingStages = 3;
#ifndef KB
#define KB 2
#endif

struct Product {
  PackedParts matrix;
  FewRows work;
  const float* bias;
  float* out;
  int rows;
  int bands;  // of one pass
  bool accumulate;
  int ahead;

  __device__ unsigned units() const { return work.passes * bands * work.stages; }
  __device__ int first_unit(int block) const { return units() * block / gridDim.x; }
  __device__ int block_of(int unit) const { return ((unit + 1) * gridDim.x - 1) / units(); }
  // Only a block's first piece can begin within a band, and only its last can outlast it.
  __device__ float* piece(int block, bool begins_band) const {
    return work.partials + (2 * block + (begins_band ? 1 : 0)) * work.pass_rows * kBandRows;
  }
};

// A band lies in one part; or, if the matrix is gated, half in each, so that it holds both terms of its outputs.
constexpr int band_tiles(const PackedParts& matrix) { return matrix.gated ? kWarps / 2 : kWarps; }

struct Band {
  int part = 0;
  int first_tile;

  __device__ Band(const PackedParts& matrix, int band) {
    for (; !matrix.gated && band >= ceil_div(matrix.parts[part].tiles(), kWarps); ++part)
      band -= ceil_div(matrix.parts[part].tiles(), kWarps);
    first_tile = band * band_tiles(matrix);
  }
};

// Adds the product of one step. `inputs` is [entry][kMmas * kMmaRows].
template <int kMmas, TensorType kType>
__device__ void multiply_step(const Step<kType>& step, const uint4* inputs, float (&sums)[kMmas][4]) {
  constexpr int kRows = kMmas * kMmaRows;
#ifdef TIDEPOOL_WARPGROUPS
  constexpr int kRunsAtOnce = KB;
  const uint64_t operand = describe_operand(inputs, kRows);
#pragma unroll
  for (int first = 0; first < step.kRuns; first += kRunsAtOnce) {
    uint4 upper[kRunsAtOnce], lower[kRunsAtOnce];
#pragma unroll
    for (int i = 0; i < kRunsAtOnce; ++i) upper[i] = step.halves(first + i, 0), lower[i] = step.halves(first + i, 1);
    begin_products();
#pragma unroll
    for (int i = 0; i < kRunsAtOnce; ++i) {
      start_product(sums, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, operand + 4 * (first + i) * kRows);
      start_product(sums, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, operand + (4 * (first + i) + 2) * kRows);
    }
    commit_products();
    wait_for_products<KB == 4 ? 0 : 1>();
  }
  wait_for_products<0>();
#else
  inputs += lane_index() / 8 * kRows + lane_index() % 8;
#pragma unroll
  for (int run = 0; run < step.kRuns; ++run) {
    const uint4 upper = step.halves(run, 0);
    const uint4 lower = step.halves(run, 1);
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      uint32_t x[4];
      load_matrices(x, inputs + 4 * run * kRows + i * kMmaRows);
      mma(sums[i], {upper.x, lower.x, upper.y, lower.y}, x[0], x[1]);
      mma(sums[i], {upper.z, lower.z, upper.w, lower.w}, x[2], x[3]);
    }
  }
#endif
}

// Takes a warp's tile through `stages` stages, in step with the rest of the block. `inputs` and `weights` are those of
// the first. The matrix may end after `steps`, half way through a stage.
template <int kMmas, TensorType kType>
__device__ void multiply(Step<kType> next, const std::byte* weights, int steps, const uint4* inputs, int stages,
                         float (&sums)[kMmas][4], int ahead) {
  extern __shared__ __align__(128) uint4 ring[];
  constexpr int kStepBytes = layout_of(kType).step_bytes();
  constexpr int kStageSteps = FewRows::kStageColumns / layout_of(kType).columns();
  constexpr int kStageSize = kStageEntries * kMmas * kMmaRows;
  constexpr bool kLoadsAhead = kType != TensorType::f32;  // two steps of those would not fit the registers
  const auto fetch = [&](int stage, int slot) {
#pragma unroll
    for (int i = threadIdx.x; i < threadIdx.x + kStageSize; i += kThreads) {
      if (stage < stages) copy_async(ring + slot * kStageSize + i, inputs + stage * kStageSize + i);
    }
    commit_copies();
  };
  if (kLoadsAhead) next.load(weights);
  if (lane_index() == 0 && steps > 1 && ahead > 0)
    prefetch_run(weights + kStepBytes, min(steps - 1, ahead % 100) * kStepBytes);
  wait_for_earlier_kernels();
  fetch(0, 0);
  fetch(1, 1);

  int slot = kRingStages - 1;
#pragma unroll 1
  for (int index = 0; index < steps; ++index, weights += kStepBytes) {
    if (!kLoadsAhead) next.load(weights);
    const Step<kType> step = next;
    if (kLoadsAhead && index + 1 < steps) next.load(weights + kStepBytes);
    if (ahead > 100 && lane_index() == 0 && index + ahead - 99 < steps)
      prefetch_run(weights + (ahead - 99) * kStepBytes, kStepBytes);
    if (index % kStageSteps == 0) {
      wait_for_copies<1>();
#ifdef TIDEPOOL_WARPGROUPS
      publish_to_products();
#endif
      __syncthreads();
      fetch(index / kStageSteps + 2, slot);
      slot = slot + 1 == kRingStages ? 0 : slot + 1;
    }
    multiply_step(step, ring + slot * kStageSize + index % kStageSteps * (kStageSize / kStageSteps), sums);
  }
}

// Adds up a band's pieces, and stores its outputs. A thread takes four outputs of a row at a time.
template <int kMmas>
__device__ void finish_band(const Product& product, int band, int first_block, int last_block) {
  constexpr int kLoads = 4;
  const PackedParts& matrix = product.matrix;
  const Band place(matrix, band % product.bands);
  const PackedPart& part = matrix.parts[place.part];
  const int first_row = band / product.bands * kMmas * kMmaRows;
  const int own = lane_index() * 4;
  float4 totals[kMmas] = {};
  for (int first = first_block; first <= last_block; first += kLoads) {
    float4 held[kLoads][kMmas] = {};
#pragma unroll
    for (int i = 0; i < kLoads * kMmas; ++i) {
      const int block = first + i / kMmas;
      const float* piece = product.piece(block, block == first_block) + (i % kMmas * kWarps + warp_index()) * kBandRows;
      if (block <= last_block) held[i / kMmas][i % kMmas] = __ldcg(reinterpret_cast<const float4*>(piece + own));
    }
#pragma unroll
    for (int i = 0; i < kLoads * kMmas; ++i) {
      const float4 term = held[i / kMmas][i % kMmas];
      float4& total = totals[i % kMmas];
      total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
    }
  }

  const bool up = matrix.gated && own >= kBandRows / 2;
  const int first_output = place.first_tile * kTileRows + own - (up ? kBandRows / 2 : 0);
#pragma unroll
  for (int i = 0; i < 4 * kMmas; ++i) {
    const float4 total = totals[i / 4];
    const int row = first_row + i / 4 * kWarps + warp_index();
    const int output = part.first_row + first_output + i % 4;
    const bool inside = first_output + i % 4 < part.rows && row < product.rows;
    float value = i % 4 == 0 ? total.x : i % 4 == 1 ? total.y : i % 4 == 2 ? total.z : total.w;
    if (product.bias != nullptr && inside) value += product.bias[up ? matrix.outputs + output : output];
    if (matrix.gated) value = silu(value) * shuffle_xor(value, kWarpSize / 2);
    if (inside && !up)
      store_output(product.out + static_cast<size_t>(row) * matrix.outputs + output, value, product.accumulate);
  }
}

template <int kMmas>
__global__ void __launch_bounds__(kThreads, 2) matvec_kernel(const __grid_constant__ Product product) {
  constexpr int kPassRows = kMmas * kMmaRows;
  let_next_kernel_start();
  const PackedParts& matrix = product.matrix;
  const int band_stages = product.work.stages;
  const int warp = shuffle(warp_index(), 0);  // which tells the compiler that the branches on types are uniform
  const int end = product.first_unit(blockIdx.x + 1);
  for (int unit = product.first_unit(blockIdx.x), stages = 0; unit < end; unit += stages) {
    const int band = unit / band_stages;
    const int first_stage = unit % band_stages;
    stages = min(band_stages - first_stage, end - unit);
    const Band place(matrix, band % product.bands);
    const PackedPart& part = matrix.parts[place.part + warp / band_tiles(matrix)];
    const int tile = min(place.first_tile + warp % band_tiles(matrix), part.tiles() - 1);
    const uint4* inputs =
        product.work.inputs + (band / product.bands * band_stages + first_stage) * kStageEntries * kPassRows;
    float sums[kMmas][4] = {};
    with_step(part.type, [&](auto step) {
      constexpr WeightLayout kLayout = step.kLayout;
      constexpr int kStageSteps = FewRows::kStageColumns / kLayout.columns();
      const int steps = kLayout.steps(matrix.inputs);
      const size_t first = static_cast<size_t>(tile) * steps + first_stage * kStageSteps;
      multiply(step, part.data + first * kLayout.step_bytes(),
               min(stages * kStageSteps, steps - first_stage * kStageSteps), inputs, stages, sums, product.ahead);
    });

    float* piece =
        product.piece(blockIdx.x, first_stage == 0) + 2 * quad_lane() * kBandRows + warp * kTileRows + quad_index();
#pragma unroll
    for (int i = 0; i < 4 * kMmas; ++i)
      piece[(i / 4 * kMmaRows + i % 2) * kBandRows + i % 4 / 2 * kQuads] = sums[i / 4][i % 4];
    __syncthreads();
    const int first_block = product.block_of(band * band_stages);
    const int last_block = product.block_of((band + 1) * band_stages - 1);
    bool last = first_block == last_block;
    if (!last && threadIdx.x == 0) {
      __threadfence();
      last = atomicAdd(product.work.arrivals + first_block, 1) == last_block - first_block;
      __threadfence();
    }
    if (__syncthreads_or(last) != 0) finish_band<kMmas>(product, band, first_block, last_block);
  }
}

}  // namespace

FewRows::FewRows(std::byte* workspace, int rows, int input_count, int matrix_rows)
    : passes(ceil_div(rows, kMaxPassRows)),
      pass_rows(round_up(ceil_div(rows, passes), kMmaRows)),
      stages(ceil_div(input_count, kStageColumns)),
      most_blocks(std::min(kMaxBlocks, passes * stages * ceil_div(matrix_rows, kBandRows))) {
  Carver carver(workspace);
  inputs = carver.take<uint4>(static_cast<size_t>(passes) * stages * kStageEntries * pass_rows);
  arrivals = carver.take<int>(most_blocks);
  partials = carver.take<float>(size_t{2} * most_blocks * pass_rows * kBandRows);
  bytes = carver.bytes();
}

void matvec(const Context& context, const MatmulArgs& args, const FewRows& work) {
  constexpr decltype(&matvec_kernel<1>) kKernels[] = {matvec_kernel<1>, matvec_kernel<2>, matvec_kernel<3>,
                                                      matvec_kernel<4>};
  const PackedParts& matrix = parts_of(args.matrix);
  int bands = 0;
  for (int i = 0; i < (matrix.gated ? 1 : matrix.count); ++i)
    bands += ceil_div(matrix.parts[i].tiles(), band_tiles(matrix));
  static const int per = getenv("PER") ? atoi(getenv("PER")) : 2, ahead = getenv("AH") ? atoi(getenv("AH")) : 4;
  const int blocks = std::min(per * context.sm_count(), work.most_blocks);
  context.launch(kKernels[work.pass_rows / kMmaRows - 1],
                 {blocks, kThreads, kRingStages * kStageEntries * work.pass_rows * sizeof(uint4)},
                 Product{matrix, work, args.bias, args.out, args.rows, bands, args.accumulate, ahead});
}

}  // namespace tidepool::cuda
