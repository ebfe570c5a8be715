#include "device/cuda/matvec.cuh"

#include <algorithm>

#include "device/cuda/activations.cuh"
#include "device/cuda/matvec_direct.cuh"
#include "device/cuda/matvec_ring.cuh"
#include "device/cuda/prepare_rows.cuh"

// The product with a few rows. One kernel rounds the inputs to f16. The next unpacks weights to f16 in registers, as
// the left operand of tensor products. The last adds up each band's pieces, in order.
namespace tidepool::cuda {
namespace {

constexpr int kMaxBlocks = 192;
constexpr int kFinishRows = 4;

__global__ void __maxnreg__(40) prepare_few_rows(MatmulArgs args, int inputs, FewRows work) {
  __shared__ uint4 runs[kPrepareThreads];
  let_next_kernel_start();
  prepare_row(args, inputs, [&](int run, const uint4& halves) {
    runs[threadIdx.x] = halves;
    sync_warp();
    const auto* pairs =
        reinterpret_cast<const uint32_t*>(runs + threadIdx.x / kSliceRuns * kSliceRuns) + run % kSliceRuns;
    const int entries = work.stages * kStageColumns / kRunColumns;
    const int pass = blockIdx.x / work.pass_rows;
    if (run < entries)
      work.inputs[(pass * entries + run) * work.pass_rows + blockIdx.x % work.pass_rows] = {pairs[0], pairs[16],
                                                                                            pairs[32], pairs[48]};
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

// Writes a thread's outputs as the inputs of the next product, for which each band of a gated matrix is a stage.
__device__ void hand_over(const FewRows& work, int row, const float (&values)[4], uint4* inputs) {
  static_assert(kBandRows == kStageColumns);
  const int column = 4 * threadIdx.x;
  const int stage = row / work.pass_rows * gridDim.x + blockIdx.x;
  const int entry = stage * kStageEntries + column / kSliceColumns * kSliceRuns + column % kGroupColumns / 2;
  for (int i = 0; i < 2; ++i) {
    auto* groups = reinterpret_cast<uint32_t*>(inputs + (entry + i) * work.pass_rows + row % work.pass_rows);
    groups[column % kSliceColumns / kGroupColumns] = pack_halves_saturating(values[2 * i], values[2 * i + 1]);
  }
}

// Grid: (bands of outputs, rows / kFinishRows). A thread takes four outputs of a row.
template <bool kGated>
__global__ void __launch_bounds__(kBandRows / 4 * kFinishRows)
    finish_kernel(const __grid_constant__ BandProduct product, const MatmulArgs args, uint4* next_inputs) {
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
  for (int i = 0; i < 4; ++i)
    totals[i] = i < count ? earlier[i] + (kGated ? activate(matrix.activation, totals[i]) * ups[i] : totals[i]) : 0;
  if (kGated && next_inputs != nullptr) {
    if (blockIdx.y * kFinishRows + threadIdx.y < args.rows) hand_over(product.work, row, totals, next_inputs);
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) out[i] = totals[i];
  }
}

}  // namespace

FewRows::FewRows(std::byte* workspace, int rows, int input_count, int matrix_rows)
    : passes(ceil_div(rows, kMaxPassRows)),
      pass_rows(round_up(ceil_div(rows, passes), rows > kMaxPassRows / 2 ? 2 * kMmaRows : kMmaRows)),
      stages(ceil_div(input_count, kStageColumns)) {
  const int bands = passes * (matrix_rows / kBandRows + kMaxMatrixParts);
  Carver carver(workspace);
  inputs = carver.take<uint4>(static_cast<size_t>(passes) * stages * kStageEntries * pass_rows);
  pieces =
      carver.take<float>(static_cast<size_t>(std::min(kMaxBlocks, bands * stages) + bands) * pass_rows * kBandRows);
  bytes = carver.bytes();
}

void prepare_inputs(const Context& context, const MatmulArgs& args, const FewRows& work) {
  context.launch(prepare_few_rows, prepare_grid(args), args, args.matrix->inputs(), work);
}

void matvec(const Context& context, const MatmulArgs& args, const FewRows& work, uint4* next_inputs) {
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
  context.launch(matrix.gated ? finish_kernel<true> : finish_kernel<false>, {blocks, dim3(kBandRows / 4, kFinishRows)},
                 product, args, next_inputs);
}

}  // namespace tidepool::cuda
