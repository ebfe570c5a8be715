#include <algorithm>
#include <chrono>

#include "base/arithmetic.h"
#include "device/cuda/dense.cuh"
#include "device/cuda/runtime/intrinsics.cuh"

// The ops that do no arithmetic on values, and the measure of bandwidth.
namespace tidepool::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsPerThread = 8;
constexpr size_t kBlockBytes = kThreads * kLoadsPerThread * sizeof(uint4);

__global__ void gather_kernel(GatherArgs args) {
  begin_kernel();
  const size_t width = args.width;
  const size_t column = blockIdx.y * kThreads + threadIdx.x;
  if (column < width) args.out[blockIdx.x * width + column] = args.in[args.indices[blockIdx.x] * width + column];
}

__global__ void mask_kernel(MaskArgs args) {
  begin_kernel();
  const int token = blockIdx.x * kThreads + threadIdx.x;
  if (token < args.vocabulary && (args.allowed[token / 32] >> token % 32 & 1) == 0) args.logits[token] = -INFINITY;
}

// Later kernels read the batch before they wait, so this one lets none start early.
__global__ void next_row_kernel(NextRowArgs args) {
  wait_for_earlier_kernels();
  args.apply();
  __threadfence();
}

__global__ void read_kernel(uint4* data) {
  wait_for_earlier_kernels();
  data += blockIdx.x * kBlockBytes / sizeof(uint4) + threadIdx.x;
  uint32_t seen = 0;
#pragma unroll
  for (int i = 0; i < kLoadsPerThread; ++i) {
    const uint4 value = load_once(data + i * kThreads);
    seen |= value.x | value.y | value.z | value.w;
  }
  if (seen == 0) *data = {};  // never, but the compiler must keep the loads
}

}  // namespace

void gather(const Context& context, const GatherArgs& args) {
  if (args.rows > 0)
    context.launch(gather_kernel, {dim3(args.rows, (args.width + kThreads - 1) / kThreads), kThreads}, args);
}

void next_row(const Context& context, const NextRowArgs& args) { context.launch(next_row_kernel, {1, 1}, args); }

void mask_logits(const Context& context, const MaskArgs& args) {
  context.launch(mask_kernel, {dim3(ceil_div(args.vocabulary, kThreads)), kThreads}, args);
}

// Reads a buffer many times the size of L2, if memory is left for one.
double measure_read_bandwidth(const Context& context) {
  constexpr size_t kWantedBytes = size_t{1} << 30;
  constexpr int kTrials = 3;
  constexpr int kReads = 8;
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  TIDEPOOL_CUDA_CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
  const auto blocks = static_cast<unsigned>(std::min(kWantedBytes, free_bytes * 3 / 4) / kBlockBytes + 1);
  const Buffer buffer = context.allocate(blocks * kBlockBytes);
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(buffer.data(), 0x5a, buffer.bytes(), context.stream()));
  TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(context.stream()));
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kReads; ++i) context.launch(read_kernel, {blocks, kThreads}, buffer.data<uint4>());
    TIDEPOOL_CUDA_CHECK(cudaStreamSynchronize(context.stream()));
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(kReads * buffer.bytes()) / seconds.count());
  }
  return best;
}

}  // namespace tidepool::cuda
