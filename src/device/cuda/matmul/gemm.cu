#include "device/cuda/matmul/gemm.cuh"

#include <algorithm>

#include "base/assert.h"
#include "device/cuda/matmul/expand.cuh"
#include "device/cuda/matmul/gemm_warpgroups.cuh"
#include "device/cuda/matmul/gemm_warps.cuh"
#include "device/cuda/matmul/round_rows.cuh"

namespace tidepool::cuda {
namespace {

constexpr size_t kSlabBytes = size_t{96} << 20;

template <typename Sum>
__global__ void __launch_bounds__(kGemmThreads + (kHasWarpgroups ? kWarpSize : 0), 1)
    gemm_kernel(const __grid_constant__ Gemm gemm) {
  let_next_kernel_start();
#ifdef TIDEPOOL_WARPGROUPS
  multiply_by_warpgroups<Sum>(gemm);
#else
  multiply_by_warps<Sum>(gemm);
#endif
}

struct Workspace {
  Workspace(std::byte* place, int rows, int input_count, int outputs, bool gated, Precision precision) {
    const int row_bytes = padded_inputs(input_count) * (precision == Precision::int8 ? 1 : sizeof(half));
    const int block_outputs = WeightPanels::kRows / (gated ? 2 : 1);
    const int blocks = ceil_div(outputs, block_outputs);
    const int fitting = std::max<int>(kSlabBytes / row_bytes / WeightPanels::kRows, 1);
    const int slab_blocks = ceil_div(blocks, ceil_div(blocks, fitting));
    slab.count = slab_blocks * block_outputs;
    slab.weights.depth = inputs.values.depth = row_bytes / (kPanelEntries * sizeof(uint4));

    Arena arena(place);
    inputs.values.entries = arena.take<uint4>(inputs.values.size(rows));
    inputs.scales = arena.take<float>(rows);
    slab.weights.entries = arena.take<uint4>(slab.weights.size(slab_blocks * WeightPanels::kRows));
    slab.terms = arena.take<OutputTerms>(slab_blocks * WeightPanels::kRows);
    bytes = arena.bytes();
  }

  RoundedRows inputs{};
  Slab slab{};  // the first
  size_t bytes;
};

Grid grid_of(const Context& context, const Gemm& gemm) {
  if (!context.has_warpgroups())
    return {gemm.tiles(), kGemmThreads, panel_slots(context.has_async_copies()) * kSlotSize * sizeof(uint4)};
  return {.blocks = std::min(gemm.tiles(), context.sm_count() / gemm.cluster * gemm.cluster),
          .threads = kGemmThreads + kWarpSize,
          .shared_bytes = sizeof(StageMemory),
          .cluster = gemm.cluster};
}

}  // namespace

size_t gemm_workspace_bytes(const MatrixSource& matrix, int rows, Precision precision) {
  return Workspace(nullptr, rows, matrix.inputs(), matrix.outputs(), matrix.gated, precision).bytes;
}

void gemm(const Context& context, const MatmulArgs& args) {
  const PackedParts& matrix = parts_of(args.matrix);
  const Precision precision = matrix.precision();
  const Workspace work(context.workspace().data(), args.rows, matrix.inputs, matrix.outputs, matrix.gated, precision);
  TIDEPOOL_ASSERT(work.bytes <= context.workspace().bytes());
  round_rows(context, args, precision, work.inputs);

  const int input_blocks = ceil_div(args.rows, InputPanels::kRows);
  for (Slab slab = work.slab; slab.first < matrix.outputs; slab.first += slab.count) {
    slab.count = std::min(slab.count, matrix.outputs - slab.first);
    expand_weights(context, args, precision, slab);
    const Gemm product{.inputs = work.inputs,
                       .slab = slab,
                       .rows = args.rows,
                       .input_blocks = input_blocks,
                       .weight_blocks = ceil_div(slab.count * (matrix.gated ? 2 : 1), WeightPanels::kRows),
                       .gated = matrix.gated,
                       .activation = matrix.activation,
                       .accumulate = args.accumulate,
                       .out = args.out,
                       .outputs = matrix.outputs,
                       .cluster = input_blocks % 2 == 0 ? 2 : 1};
    context.launch(precision == Precision::int8 ? gemm_kernel<int> : gemm_kernel<float>, grid_of(context, product),
                   product);
  }
}

}  // namespace tidepool::cuda
