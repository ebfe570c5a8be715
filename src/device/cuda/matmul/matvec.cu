#include "device/cuda/matmul/matvec.cuh"

#include <algorithm>

#include "device/cuda/matmul/matvec_direct.cuh"
#include "device/cuda/matmul/matvec_ring.cuh"
#include "device/cuda/matmul/prepare_rows.cuh"
#include "device/cuda/rows/activations.cuh"

// The product with a few rows. One kernel rounds the inputs to f16. The next unpacks weights to f16 in registers, as
// the left operand of tensor products. The last adds up each band's pieces, in order.
namespace tidepool::cuda {
namespace {

constexpr int kMaxBlocks = 192;
constexpr int kFinishRows = 4;
// On Hopper such a block just fits beside one of the next product, which can then start on its weights.
constexpr int kFinishRegisters = kHasWarpgroups ? 40 : 64;
constexpr int kRescaleBands = 2;

__global__ void __maxnreg__(40) prepare_few_rows(MatmulArgs args, int inputs, FewRows work) {
  __shared__ uint4 runs[kPrepareThreads];
  let_next_kernel_start();
  const InputRow row(args, inputs, gridDim.y);
  if (threadIdx.x == 0 && blockIdx.y == 0) work.scales[blockIdx.x] = row.scale();
  const int first_entry = blockIdx.x / work.pass_rows * work.stages * kStageEntries;
  row.for_each_run([&](int index, const Run& run) {
    runs[threadIdx.x] = run.halves(row.scale());
    sync_warp();
    const auto* pairs =
        reinterpret_cast<const uint32_t*>(runs + threadIdx.x / kSliceRuns * kSliceRuns) + index % kSliceRuns;
    work.inputs[(first_entry + index) * work.pass_rows + blockIdx.x % work.pass_rows] = {pairs[0], pairs[16], pairs[32],
                                                                                         pairs[48]};
    sync_warp();
  });
}

template <int kMmas>
__global__ void __maxnreg__(kHasWarpgroups ? 96 : 128) matvec_kernel(const __grid_constant__ BandProduct product) {
  let_next_kernel_start();
#ifdef TIDEPOOL_WARPGROUPS
  multiply_through_ring<kMmas>(product);
#else
  multiply_directly<kMmas>(product);
#endif
}

// The pieces of one band, as a thread reads four of their sums.
struct BandPieces {
  __device__ BandPieces(const BandProduct& product, int band, int row)
      : stride(product.work.pass_rows * kBandRows / 4) {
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

// The four outputs of a row and a band that a thread takes. Making one reads only the bias, so it need not wait.
template <bool kGated>
class FourOutputs {
 public:
  __device__ FourOutputs(const BandProduct& product, const MatmulArgs& args, int row, int band)
      : product_(product),
        row_(row),
        own_(product, row / product.work.pass_rows * product.bands + band, row % product.work.pass_rows),
        up_(kGated ? BandPieces(product, row / product.work.pass_rows * product.bands + band + product.first_bands[1],
                                row % product.work.pass_rows)
                   : own_) {
    const int index = product.part_of(band);
    const int within = (band - product.first_bands[index]) * kBandRows + 4 * threadIdx.x;
    first = product.matrix.parts[index].first_row + within;
    count = product.matrix.parts[index].rows - within;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (args.bias == nullptr || i >= count) continue;
      biases_[i] = args.bias[first + i];
      if (kGated) up_biases_[i] = args.bias[product.matrix.outputs + first + i];
    }
  }

  // Zeros past the count.
  __device__ void compute(float (&values)[4]) const {
    constexpr int kLoads = kGated ? 2 : 8;
    const float scale = product_.work.scales[row_];
    float sums[4], ups[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i] = biases_[i] * half_scale_inverse(scale), ups[i] = up_biases_[i] * half_scale_inverse(scale);
    for (int from = 0; from < max(own_.count, up_.count); from += kLoads) {
      own_.add<kLoads>(from, sums);
      if (kGated) up_.add<kLoads>(from, ups);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float value = sums[i] * scale;
      if (kGated) value = activate(product_.matrix.activation, value) * (ups[i] * scale);
      values[i] = i < count ? value : 0;
    }
  }

  int first;
  int count;  // at least that many

 private:
  const BandProduct& product_;
  int row_;
  BandPieces own_, up_;
  float biases_[4] = {}, up_biases_[4] = {};
};

// Grid: (bands of outputs, rows / kFinishRows).
template <bool kGated>
__global__ void __maxnreg__(kFinishRegisters)
    finish_kernel(const __grid_constant__ BandProduct product, const MatmulArgs args) {
  let_next_kernel_start();
  const int row = blockIdx.y * kFinishRows + threadIdx.y;
  if (row >= args.rows) return;
  const FourOutputs<kGated> outputs(product, args, row, blockIdx.x);
  wait_for_earlier_kernels();

  float* out = args.out + static_cast<size_t>(row) * product.matrix.outputs + outputs.first;
  float earlier[4], values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) earlier[i] = args.accumulate && i < outputs.count ? out[i] : 0;
  outputs.compute(values);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < outputs.count) out[i] = earlier[i] + values[i];
  }
}

// Each band of a gated matrix is a stage of the next product.
__device__ void store_as_inputs(const FewRows& next, int row, int band, const float (&values)[4], float factor) {
  static_assert(kBandRows == kStageColumns);
  const int column = 4 * threadIdx.x;
  const int stage = row / next.pass_rows * next.stages + band;
  const int entry = stage * kStageEntries + column / kSliceColumns * kSliceRuns + column % kGroupColumns / 2;
  for (int i = 0; i < 2; ++i) {
    auto* groups = reinterpret_cast<uint32_t*>(next.inputs + (entry + i) * next.pass_rows + row % next.pass_rows);
    groups[column % kSliceColumns / kGroupColumns] = pack_halves(values[2 * i] * factor, values[2 * i + 1] * factor);
  }
}

// In place of finish_kernel. No block sees a whole row, so this takes its scale to be 1 and notes its magnitudes.
__global__ void __maxnreg__(kFinishRegisters)
    hand_over_kernel(const __grid_constant__ BandProduct product, const MatmulArgs args, const FewRows next) {
  let_next_kernel_start();
  const int row = blockIdx.y * kFinishRows + threadIdx.y;
  if (row >= args.rows) return;
  const FourOutputs<true> outputs(product, args, row, blockIdx.x);
  wait_for_earlier_kernels();

  float values[4];
  outputs.compute(values);
  store_as_inputs(next, row, blockIdx.x, values, 1);
  const float largest = warp_max(magnitude_of({values[0], values[1], values[2], values[3]}));
  if (lane_index() == 0) next.magnitudes[2 * (row * next.stages + blockIdx.x) + threadIdx.x / kWarpSize] = largest;
}

// Finds a row's scale, and in the rare case that it is not 1 hands the row over again. Grid: rows.
__global__ void __maxnreg__(64)
    rescale_kernel(const __grid_constant__ BandProduct product, const MatmulArgs args, const FewRows next) {
  begin_kernel();
  float largest = 0;
#pragma unroll 4
  for (int stage = lane_index(); stage < next.stages; stage += kWarpSize) {
    const float2 slices = reinterpret_cast<const float2*>(next.magnitudes)[blockIdx.x * next.stages + stage];
    largest = fmaxf(largest, fmaxf(slices.x, slices.y));
  }
  const float scale = half_scale(warp_max(largest));
  if (threadIdx.x == 0 && threadIdx.y == 0) next.scales[blockIdx.x] = scale;
  if (scale == 1) return;
  for (int band = threadIdx.y; band < next.stages; band += kRescaleBands) {
    float values[4];
    FourOutputs<true>(product, args, blockIdx.x, band).compute(values);
    store_as_inputs(next, blockIdx.x, band, values, half_scale_inverse(scale));
  }
}

}  // namespace

FewRows::FewRows(std::byte* workspace, int rows, int input_count, int matrix_rows)
    : passes(ceil_div(rows, kMaxPassRows)),
      pass_rows(round_up(ceil_div(rows, passes), rows > kMaxPassRows / 2 ? 2 * kMmaRows : kMmaRows)),
      stages(ceil_div(input_count, kStageColumns)) {
  const int bands = passes * (matrix_rows / kBandRows + kMaxMatrixParts);
  Arena arena(workspace);
  inputs = arena.take<uint4>(static_cast<size_t>(passes) * stages * kStageEntries * pass_rows);
  scales = arena.take<float>(rows);
  magnitudes = arena.take<float>(static_cast<size_t>(rows) * 2 * stages);
  input_bytes = arena.bytes();
  pieces = arena.take<float>(static_cast<size_t>(std::min(kMaxBlocks, bands * stages) + bands) * pass_rows * kBandRows);
  bytes = arena.bytes();
}

void prepare_inputs(const Context& context, const MatmulArgs& args, const FewRows& work) {
  const int inputs = args.matrix->inputs();
  context.launch(prepare_few_rows, {dim3(args.rows, blocks_for_row(inputs)), kPrepareThreads}, args, inputs, work);
}

void matvec(const Context& context, const MatmulArgs& args, const FewRows& work, const FewRows* next) {
  constexpr decltype(&matvec_kernel<1>) kKernels[] = {matvec_kernel<1>, matvec_kernel<2>, matvec_kernel<3>,
                                                      matvec_kernel<4>, nullptr,          matvec_kernel<6>,
                                                      nullptr,          matvec_kernel<8>};
  BandProduct product{parts_of(args.matrix), work, Gain(parts_of(args.matrix).largest_factor)};
  const PackedParts& matrix = product.matrix;
  for (int i = 0; i < matrix.count; ++i) {
    const WeightLayout layout = layout_of(matrix.parts[i].type);
    product.bands = product.first_bands[i + 1] = product.first_bands[i] + ceil_div(matrix.parts[i].rows, kBandRows);
    product.step_bytes[i] = layout.step_bytes();
    product.stage_steps[i] = kStageColumns / layout.columns();
  }
  product.units = work.passes * product.bands * work.stages;
  product.blocks = std::min<unsigned>(std::min(context.sm_count(), kMaxBlocks), product.units);
  const Grid grid = context.has_warpgroups()
                        ? Grid{product.blocks, kRingThreads, plan_ring(context.max_shared_bytes(), product)}
                        : Grid{product.blocks, kDirectThreads, direct_shared_bytes(work.pass_rows)};
  context.launch(kKernels[work.pass_rows / kMmaRows - 1], grid, product);
  const dim3 blocks(matrix.gated ? product.first_bands[1] : product.bands, ceil_div(args.rows, kFinishRows));
  const dim3 threads(kBandRows / 4, kFinishRows);
  if (next == nullptr)
    return context.launch(matrix.gated ? finish_kernel<true> : finish_kernel<false>, {blocks, threads}, product, args);
  context.launch(hand_over_kernel, {blocks, threads}, product, args, *next);
  context.launch(rescale_kernel, {args.rows, dim3(threads.x, kRescaleBands)}, product, args, *next);
}

}  // namespace tidepool::cuda
