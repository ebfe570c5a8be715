#include "device/cuda/matvec.cuh"

#include <algorithm>
#include <cstdlib>

#include "device/cuda/activations.cuh"
#include "device/cuda/prepare_rows.cuh"
#include "device/cuda/warpgroup.cuh"
#include "device/cuda/weight_step.cuh"

// The product with a few rows. Weights are unpacked to f16 in registers as the left operand of tensor products, and the
// inputs pass through shared memory, where a band of tiles shares them. The stages of all bands form one line of units,
// which is cut evenly among the blocks. A second kernel adds up each band's pieces, in order.
namespace tidepool::cuda {
namespace {

#ifndef KB
#define KB 2
#endif
#ifndef KW
#define KW 16
#endif
#ifndef KA
#define KA 3
#endif
#ifndef KS
#define KS 2
#endif
#ifndef PRE
#define PRE 1
#endif
#ifndef KF
#define KF 4
#endif
constexpr int kWarps = KW;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBandRows = kWarps * kTileRows;
constexpr int kMmaRows = 8;  // input rows of one mma
constexpr int kMaxPassRows = 32;
constexpr int kMaxBlocks = 192 * 16 / KW;
constexpr int kStageEntries = FewRows::kStageColumns / 8;  // for each input row
constexpr int kBatchStages = KS;                           // that arrive together, in one half of the shared memory
constexpr int kStepsAhead = KA;                            // that are asked into L2
constexpr int kFirstSteps = KF;                            // the same at the start, while the inputs are being prepared
constexpr int kFinishRows = 4;

struct Product {
  PackedParts matrix;
  FewRows work;
  int first_bands[kMaxMatrixParts + 1];  // of each part, within a pass
  int step_bytes[kMaxMatrixParts];
  int stage_steps[kMaxMatrixParts];
  int bands;  // of a pass
  unsigned units;
  unsigned blocks;

  __device__ int first_unit(int block) const { return units * block / blocks; }
  __device__ int block_of(int unit) const { return ((unit + 1) * blocks - 1) / units; }
  __device__ int part_of(int band) const {
    int part = 0;
    while (band >= first_bands[part + 1]) ++part;
    return part;
  }
  __device__ float* piece(int block, int band) const {
    return work.pieces + static_cast<size_t>(block + band) * work.pass_rows * kBandRows;
  }
};

// A block's run of units within one band, and a warp's tile of it. Warps past the end of a part repeat its last tile.
struct Piece {
  __device__ Piece(const Product& product, int first_unit, int end_unit, int warp) : band(first_unit / product.work.stages) {
    const int first_stage = first_unit - band * product.work.stages;
    const int in_pass = band % product.bands;
    const int index = product.part_of(in_pass);
    const PackedPart& part = product.matrix.parts[index];
    const int stage_steps = product.stage_steps[index];
    const int tile_steps = ceil_div(product.matrix.inputs * stage_steps, FewRows::kStageColumns);
    const int tile = min((in_pass - product.first_bands[index]) * kWarps + warp, part.tiles() - 1);
    type = part.type;
    step_bytes = product.step_bytes[index];
    stages = min(product.work.stages - first_stage, end_unit - first_unit);
    steps = min(stages * stage_steps, tile_steps - first_stage * stage_steps);
    weights = part.data + (static_cast<size_t>(tile) * tile_steps + first_stage * stage_steps) * step_bytes;
  }

  __device__ void prefetch(int count) const { prefetch_run(weights, min(count, steps) * step_bytes); }

  int band;
  TensorType type;
  int step_bytes;
  int stages;
  int steps;  // a matrix may end half way through a stage
  const std::byte* weights;
};

// It also asks for the product's first weights: that kernel takes a whole multiprocessor, and so cannot start early.
__global__ void __maxnreg__(40) prepare_few_rows(const __grid_constant__ Product product, const MatmulArgs args) {
  __shared__ uint4 runs[kPrepareThreads];
  let_next_kernel_start();
  const FewRows& work = product.work;
  const int tile = threadIdx.x * gridDim.x * gridDim.y + blockIdx.y * gridDim.x + blockIdx.x;
  if (const int block = tile / kWarps; PRE && block < product.blocks)
    Piece(product, product.first_unit(block), product.first_unit(block + 1), tile % kWarps).prefetch(kFirstSteps);
  prepare_row(args, product.matrix.inputs, [&](int run, const uint4& halves) {
    runs[threadIdx.x] = halves;
    sync_warp();
    const auto* pairs =
        reinterpret_cast<const uint32_t*>(runs + threadIdx.x / kSliceRuns * kSliceRuns) + run % kSliceRuns;
    const int entries = work.stages * FewRows::kStageColumns / kRunColumns;
    const int pass = blockIdx.x / work.pass_rows;
    if (run < entries)
      work.inputs[(pass * entries + run) * work.pass_rows + blockIdx.x % work.pass_rows] = {pairs[0], pairs[16],
                                                                                            pairs[32], pairs[48]};
  });
}

// The inputs of a block's units, one after another. A batch arrives while the one before it is in use.
template <int kMmas>
class InputStream {
 public:
  __device__ InputStream(const Product& product, int first_unit, int end_unit)
      : product_(product),
        stage_(first_unit % product.work.stages),
        band_(first_unit / product.work.stages % product.bands),
        pass_(first_unit / product.work.stages / product.bands),
        unfetched_(end_unit - first_unit) {}

  __device__ void start() { fetch(0); }

  // By the whole block. No load of weights should be in flight, since publishing would wait for it.
  __device__ const uint4* next() {
    if (taken_ % kBatchStages == 0) {
      wait_for_copies<0>();
#ifdef TIDEPOOL_WARPGROUPS
      publish_to_products();
#endif
      __syncthreads();
      fetch(taken_ + kBatchStages);
    }
    return place(taken_++);
  }

  static constexpr int kStageSize = kStageEntries * kMmas * kMmaRows;

 private:
  __device__ static uint4* place(unsigned index) {
    extern __shared__ __align__(128) uint4 halves[];
    return halves + index % (2 * kBatchStages) * kStageSize;
  }

  __device__ void fetch(unsigned first) {
#pragma unroll
    for (int i = 0; i < kBatchStages && unfetched_ > 0; ++i, --unfetched_) {
      const uint4* from = product_.work.inputs + (pass_ * product_.work.stages + stage_) * kStageSize + threadIdx.x;
#pragma unroll
      for (int at = 0; at < kStageSize; at += kThreads) {
        if (at + kThreads <= kStageSize || at + threadIdx.x < kStageSize)
          copy_async(place(first + i) + threadIdx.x + at, from + at);
      }
      if (++stage_ < product_.work.stages) continue;
      stage_ = 0;
      if (++band_ == product_.bands) band_ = 0, ++pass_;
    }
    commit_copies();
  }

  const Product& product_;
  int stage_, band_, pass_;  // of the next unit to fetch
  int unfetched_;
  unsigned taken_ = 0;
};

// Adds the product of one step. `inputs` is [entry][kMmas * kMmaRows].
template <int kMmas, TensorType kType>
__device__ void multiply_step(const Step<kType>& step, const uint4* inputs, float (&sums)[kMmas][4]) {
  constexpr int kRows = kMmas * kMmaRows;
#ifdef TIDEPOOL_WARPGROUPS
  constexpr int kRunsAtOnce = KB;
  const uint32_t operand = describe_operand(inputs, kRows);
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

template <int kMmas, TensorType kType>
__device__ void multiply(Step<kType> next, const Piece& piece, InputStream<kMmas>& stream, float (&sums)[kMmas][4]) {
  constexpr int kStepBytes = layout_of(kType).step_bytes();
  constexpr int kStageSteps = FewRows::kStageColumns / layout_of(kType).columns();
  constexpr bool kLoadsAhead = kType != TensorType::f32;  // two steps of those would not fit the registers
  const std::byte* weights = piece.weights;
  const uint4* inputs = nullptr;
  if (kLoadsAhead) next.load(weights);
#pragma unroll 1
  for (int index = 0; index < piece.steps; ++index, weights += kStepBytes) {
    inputs = index % kStageSteps == 0 ? stream.next() : inputs + stream.kStageSize / kStageSteps;
    if (!kLoadsAhead) next.load(weights);
    const Step<kType> step = next;
    if (kLoadsAhead && index + 1 < piece.steps) next.load(weights + kStepBytes);
    if (kStepsAhead > 0 && index + kStepsAhead < piece.steps)
      prefetch_lines<kStepBytes>(weights + kStepsAhead * kStepBytes);
    multiply_step(step, inputs, sums);
  }
}

template <int kMmas>
__global__ void __launch_bounds__(kThreads, 16 / KW) matvec_kernel(const __grid_constant__ Product product) {
  let_next_kernel_start();
  const int first = product.first_unit(blockIdx.x);
  const int end = product.first_unit(blockIdx.x + 1);
  InputStream<kMmas> stream(product, first, end);
  Piece piece(product, first, end, warp_index());
  if (!PRE && lane_index() == 0) piece.prefetch(kFirstSteps);
  for (int unit = first; unit < end;) {
    const Piece own = piece;
    const bool starts = unit == first;
    unit += own.stages;
    if (unit < end) {
      piece = Piece(product, unit, end, warp_index());
      if (lane_index() == 0) piece.prefetch(max(kStepsAhead, 1));
    }
    if (starts) {
      wait_for_earlier_kernels();
      stream.start();
    }
    float sums[kMmas][4] = {};
    with_step(own.type, [&](auto step) { multiply(step, own, stream, sums); });
    float* out =
        product.piece(blockIdx.x, own.band) + 2 * quad_lane() * kBandRows + warp_index() * kTileRows + quad_index();
#pragma unroll
    for (int i = 0; i < 4 * kMmas; ++i)
      out[(i / 4 * kMmaRows + i % 2) * kBandRows + i % 4 / 2 * kQuads] = sums[i / 4][i % 4];
  }
}

// The pieces of one band, as a thread reads four of their sums.
struct BandPieces {
  __device__ BandPieces(const Product& product, int band, int row) : stride(product.work.pass_rows * kBandRows / 4) {
    const int first_block = product.block_of(band * product.work.stages);
    count = product.block_of((band + 1) * product.work.stages - 1) + 1 - first_block;
    first = reinterpret_cast<const float4*>(product.piece(first_block, band) + row * kBandRows) + threadIdx.x;
  }

  template <int kLoads>
  __device__ void add(int from, float (&totals)[4]) const {
    float4 held[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) held[i] = from + i < count ? first[(from + i) * stride] : float4{};
#pragma unroll
    for (const float4& term : held) totals[0] += term.x, totals[1] += term.y, totals[2] += term.z, totals[3] += term.w;
  }

  const float4* first;
  int stride;
  int count;
};

// Grid: (bands of outputs, rows / kFinishRows). A thread takes four outputs of a row.
template <bool kGated>
__global__ void __launch_bounds__(kBandRows / 4 * kFinishRows)
    finish_kernel(const __grid_constant__ Product product, const MatmulArgs args) {
  constexpr int kLoads = kGated ? 2 : 8;
  let_next_kernel_start();
  const PackedParts& matrix = product.matrix;
  const int row = min(blockIdx.y * kFinishRows + threadIdx.y, args.rows - 1);
  const int band = row / product.work.pass_rows * product.bands + blockIdx.x;
  const int index = product.part_of(blockIdx.x);
  const int first = (blockIdx.x - product.first_bands[index]) * kBandRows + 4 * threadIdx.x;
  const int count = blockIdx.y * kFinishRows + threadIdx.y < args.rows ? matrix.parts[index].rows - first : 0;
  const int output = matrix.parts[index].first_row + first;
  const BandPieces own(product, band, row % product.work.pass_rows);
  const BandPieces up = kGated ? BandPieces(product, band + product.first_bands[1], row % product.work.pass_rows) : own;
  float totals[4] = {}, ups[4] = {}, earlier[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (args.bias != nullptr && i < count)
      totals[i] = args.bias[output + i], ups[i] = kGated ? args.bias[matrix.outputs + output + i] : 0;
  }
  wait_for_earlier_kernels();

  float* out = args.out + static_cast<size_t>(row) * matrix.outputs + output;
#pragma unroll
  for (int i = 0; i < 4; ++i) earlier[i] = args.accumulate && i < count ? out[i] : 0;
  for (int from = 0; from < max(own.count, up.count); from += kLoads) {
    own.add<kLoads>(from, totals);
    if (kGated) up.add<kLoads>(from, ups);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) out[i] = earlier[i] + (kGated ? silu(totals[i]) * ups[i] : totals[i]);
  }
}

}  // namespace

FewRows::FewRows(std::byte* workspace, int rows, int input_count, int matrix_rows)
    : passes(ceil_div(rows, kMaxPassRows)),
      pass_rows(round_up(ceil_div(rows, passes), kMmaRows)),
      stages(ceil_div(input_count, kStageColumns)) {
  const int bands = passes * (matrix_rows / kBandRows + kMaxMatrixParts);
  Carver carver(workspace);
  inputs = carver.take<uint4>(static_cast<size_t>(passes) * stages * kStageEntries * pass_rows);
  pieces =
      carver.take<float>(static_cast<size_t>(std::min(kMaxBlocks, bands * stages) + bands) * pass_rows * kBandRows);
  bytes = carver.bytes();
}

void matvec(const Context& context, const MatmulArgs& args, const FewRows& work) {
  constexpr decltype(&matvec_kernel<1>) kKernels[] = {
#ifdef ONLY
      matvec_kernel<1>, matvec_kernel<3>, matvec_kernel<3>, matvec_kernel<3>
#else
      matvec_kernel<1>, matvec_kernel<2>, matvec_kernel<3>, matvec_kernel<4>
#endif
  };
  Product product{parts_of(args.matrix), work};
  const PackedParts& matrix = product.matrix;
  for (int i = 0; i < matrix.count; ++i) {
    const WeightLayout layout = layout_of(matrix.parts[i].type);
    product.bands = product.first_bands[i + 1] = product.first_bands[i] + ceil_div(matrix.parts[i].rows, kBandRows);
    product.step_bytes[i] = layout.step_bytes();
    product.stage_steps[i] = FewRows::kStageColumns / layout.columns();
  }
  product.units = work.passes * product.bands * work.stages;
  product.blocks = std::min<unsigned>(std::min(context.sm_count() * 16 / KW, kMaxBlocks), product.units);
  context.launch(prepare_few_rows, prepare_grid(args), product, args);
  const size_t shared_bytes = 2 * kBatchStages * kStageEntries * work.pass_rows * sizeof(uint4);
  context.launch(kKernels[work.pass_rows / kMmaRows - 1], {product.blocks, kThreads, shared_bytes}, product);
  const dim3 blocks(matrix.gated ? product.first_bands[1] : product.bands, ceil_div(args.rows, kFinishRows));
  context.launch(matrix.gated ? finish_kernel<true> : finish_kernel<false>, {blocks, dim3(kBandRows / 4, kFinishRows)},
                 product, args);
}

}  // namespace tidepool::cuda
