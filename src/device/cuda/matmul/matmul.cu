#include "device/cuda/matmul/matmul.cuh"

#include <cublas_v2.h>

#include <algorithm>

#include "base/error.h"
#include "device/cuda/matmul/matvec.cuh"
#include "device/cuda/matmul/prepare_rows.cuh"
#include "device/cuda/matmul/row_product.cuh"
#include "device/cuda/rows/activations.cuh"

namespace tidepool::cuda {
namespace {

// With more rows, cuBLAS gains about as much as expanding the weights costs.
constexpr int kMaxDirectRows = 512;
constexpr int kFewestDirectRows = 96;  // the logits of four drafts
constexpr size_t kSlabBytes = size_t{96} << 20;
constexpr int kSlabRowMultiple = 256;
constexpr size_t kBlasBytes = size_t{32} << 20;  // what cuBLAS asks for on Hopper
constexpr int kFinishThreads = 256;

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS failed: {}; --device cpu avoids it", cublasGetStatusString(status));
}

// Into [row][runs], in the order of expand_rows(). What cuBLAS is to add to, if anything, gets the row's scale too.
__global__ void __maxnreg__(40) prepare_many_rows(MatmulArgs args, int inputs, uint4* out, float* scales, int addends) {
  let_next_kernel_start();
  const InputRow row(args, inputs, 1);
  const float scale = row.scale();
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
  const size_t runs = padded_inputs(inputs) / kRunColumns;
  row.for_each_run([&](int index, const Run& run) {
    const int slice = index / kSliceRuns * kSliceRuns;
    if (index < runs)
      out[blockIdx.x * runs + slice + index % kGroupRuns * kQuadLanes + index / kGroupRuns % kQuadLanes] =
          run.halves(scale);
  });
  if (scale == 1) return;
  for (int i = threadIdx.x; i < addends; i += kPrepareThreads) args.out[size_t{blockIdx.x} * addends + i] /= scale;
}

__global__ void finish_many_rows(MatmulArgs args, int outputs, const float* scales) {
  begin_kernel();
  const float scale = scales[blockIdx.x];
  if (scale == 1 && args.bias == nullptr) return;
  float* out = args.out + size_t{blockIdx.x} * outputs;
  for (int i = threadIdx.x; i < outputs; i += kFinishThreads)
    out[i] = out[i] * scale + (args.bias == nullptr ? 0 : args.bias[i]);
}

// `products` is [rows][2][count], for the outputs from `first` on.
__global__ void gate_kernel(MatmulArgs args, Activation activation, int outputs, int first, int count,
                            const float* products, const float* scales) {
  begin_kernel();
  const size_t row = blockIdx.x;
  const float scale = scales[row];
  constexpr int kBatch = 4;  // loads in flight
  for (int start = threadIdx.x; start < count; start += kBatch * kFinishThreads) {
    float gates[kBatch];
    float ups[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int i = min(start + j * kFinishThreads, count - 1);
      gates[j] = products[2 * row * count + i] * scale + (args.bias == nullptr ? 0 : args.bias[first + i]);
      ups[j] =
          products[(2 * row + 1) * count + i] * scale + (args.bias == nullptr ? 0 : args.bias[outputs + first + i]);
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int i = start + j * kFinishThreads;
      float* out = args.out + row * outputs + first + i;
      if (i < count) *out = activate(activation, gates[j]) * ups[j] + (args.accumulate ? *out : 0);
    }
  }
}

// The workspace of a product with many rows.
struct Slabs {
  Slabs(std::byte* workspace, int rows, int input_count, int outputs, bool gated) {
    const size_t columns = padded_inputs(input_count);
    const size_t output_bytes = gated ? 2 * (columns * sizeof(half) + rows * sizeof(float)) : columns * sizeof(half);
    const size_t slab_bytes = std::min(std::max(kSlabBytes, kSlabRowMultiple * output_bytes),
                                       round_up(outputs, kSlabRowMultiple) * output_bytes);
    const int most = static_cast<int>(slab_bytes / output_bytes) / kSlabRowMultiple * kSlabRowMultiple;
    slab_outputs = round_up(ceil_div(outputs, ceil_div(outputs, most)), kSlabRowMultiple);

    // The size grows with the rows, so that the largest step bounds all others.
    Arena arena(workspace);
    blas = arena.take<std::byte>(kBlasBytes);
    inputs = arena.take<uint4>(rows * columns / kRunColumns);
    scales = arena.take<float>(rows);
    Arena slab(arena.take<std::byte>(slab_bytes));
    weights = slab.take<half>((gated ? 2 : 1) * slab_outputs * columns);
    products = slab.take<float>(gated ? size_t{2} * slab_outputs * rows : 0);
    bytes = arena.bytes();
  }

  int slab_outputs;
  std::byte* blas;
  uint4* inputs;
  float* scales;
  half* weights;
  float* products;
  size_t bytes;
};

// Expands the rows that make `count` outputs from `first` on, and returns how many those are.
int expand_slab(const Context& context, const PackedParts& matrix, int first, int count, half* out) {
  int expanded = 0;
  for (const PackedPart& part : std::span(matrix.parts, matrix.count)) {
    const int start = first - (matrix.gated ? 0 : part.first_row);
    const int rows = std::min(start + count, part.rows) - std::max(start, 0);
    if (rows <= 0) continue;
    expand_rows(context, part, matrix.inputs, std::max(start, 0), rows,
                out + static_cast<size_t>(expanded) * padded_inputs(matrix.inputs));
    expanded += rows;
  }
  return expanded;
}

// A very wide matrix takes fewer, so that its partial sums need about the room of a slab.
int most_direct_rows(int matrix_rows) {
  const auto fitting = static_cast<int>(std::min<size_t>(kSlabBytes / sizeof(float) / matrix_rows, kMaxDirectRows));
  return std::max(fitting / kMaxPassRows * kMaxPassRows, kFewestDirectRows);
}

int matrix_rows(const PackedParts& matrix) { return matrix.outputs * (matrix.gated ? 2 : 1); }
bool is_direct(const MatmulArgs& args) { return args.rows <= most_direct_rows(matrix_rows(parts_of(args.matrix))); }

FewRows few_rows(const Context& context, const MatmulArgs& args, std::byte* place) {
  const PackedParts& matrix = parts_of(args.matrix);
  const FewRows work(place, args.rows, matrix.inputs, matrix_rows(matrix));
  TIDEPOOL_ASSERT(place + work.bytes <= context.workspace().data() + context.workspace().bytes());
  return work;
}

}  // namespace

size_t matmul_workspace_bytes(const OpLimits& limits) {
  size_t bytes = 0;
  for (const MatrixSource& matrix : limits.matrices) {
    const int most = most_direct_rows(matrix.rows());
    const int rows = std::min(round_up(limits.rows, kMaxPassRows), most);
    const size_t handed_over = matrix.gated ? FewRows(nullptr, rows, matrix.outputs(), 0).input_bytes : 0;
    bytes = std::max(bytes, handed_over + FewRows(nullptr, rows, matrix.inputs(), matrix.rows()).bytes);
    if (limits.rows > most)
      bytes = std::max(bytes, Slabs(nullptr, limits.rows, matrix.inputs(), matrix.outputs(), matrix.gated).bytes);
  }
  return bytes;
}

void Matmul::reserve(const OpLimits& limits) {
  const auto needs_blas = [&](const MatrixSource& matrix) { return limits.rows > most_direct_rows(matrix.rows()); };
  if (blas_ != nullptr || std::ranges::none_of(limits.matrices, needs_blas)) return;
  cublasHandle_t handle = nullptr;
  check_blas(cublasCreate(&handle));
  blas_.reset(handle, cublasDestroy);
}

void Matmul::run(const Context& context, const MatmulArgs& args) const {
  if (args.rows == 0) return;
  if (const auto product = args.rows == 1 ? plan_row_product(context, args) : std::nullopt)
    return launch_row_product(context, *product);
  if (!is_direct(args)) return run_many_rows(context, args);
  const FewRows work = few_rows(context, args, context.workspace().data());
  prepare_inputs(context, args, work);
  matvec(context, args, work);
}

void Matmul::feed_forward(const Context& context, const MatmulArgs& gated, const MatmulArgs& down) const {
  if (gated.rows == 0 || !is_direct(gated) || !is_direct(down)) return run(context, gated), run(context, down);
  const FewRows second = few_rows(context, down, context.workspace().data());
  const FewRows first = few_rows(context, gated, context.workspace().data() + second.input_bytes);
  prepare_inputs(context, gated, first);
  matvec(context, gated, first, &second);
  matvec(context, down, second);
}

void Matmul::run_many_rows(const Context& context, const MatmulArgs& args) const {
  const PackedParts& matrix = parts_of(args.matrix);
  const Slabs slabs(context.workspace().data(), args.rows, matrix.inputs, matrix.outputs, matrix.gated);
  TIDEPOOL_ASSERT(blas_ != nullptr && slabs.bytes <= context.workspace().bytes());
  check_blas(cublasSetStream(blas_.get(), context.stream()));
  check_blas(cublasSetWorkspace(blas_.get(), slabs.blas, kBlasBytes));
  const bool adds = args.accumulate && !matrix.gated;
  context.launch(prepare_many_rows, {args.rows, kPrepareThreads}, args, matrix.inputs, slabs.inputs, slabs.scales,
                 adds ? matrix.outputs : 0);

  const int columns = padded_inputs(matrix.inputs);
  const float one = 1;
  const float keep = adds ? 1 : 0;
  for (int first = 0; first < matrix.outputs; first += slabs.slab_outputs) {
    const int count = std::min(slabs.slab_outputs, matrix.outputs - first);
    const int weight_rows = expand_slab(context, matrix, first, count, slabs.weights);
    check_blas(cublasGemmEx(blas_.get(), CUBLAS_OP_T, CUBLAS_OP_N, weight_rows, args.rows, columns, &one, slabs.weights,
                            CUDA_R_16F, columns, slabs.inputs, CUDA_R_16F, columns, &keep,
                            matrix.gated ? slabs.products : args.out + first, CUDA_R_32F,
                            matrix.gated ? weight_rows : matrix.outputs, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    if (matrix.gated)
      context.launch(gate_kernel, {args.rows, kFinishThreads}, args, matrix.activation, matrix.outputs, first, count,
                     slabs.products, slabs.scales);
  }
  if (!matrix.gated) context.launch(finish_many_rows, {args.rows, kFinishThreads}, args, matrix.outputs, slabs.scales);
}

}  // namespace tidepool::cuda
