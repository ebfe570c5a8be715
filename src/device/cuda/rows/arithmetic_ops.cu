#include "device/cuda/dense.cuh"
#include "device/cuda/rows/activations.cuh"
#include "device/cuda/runtime/intrinsics.cuh"

// A block takes a row, or a run of kThreads of its values.
namespace tidepool::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

Grid value_grid(int rows, int width) { return {dim3(rows, ceil_div(width, kThreads)), kThreads}; }

template <typename Term>
__device__ float row_mean(int width, const Term& term) {
  __shared__ float warp_sums[kWarps];
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += kThreads) sum += term(i);
  sum = warp_sum(sum);
  __syncthreads();  // an earlier call's sums have been read
  if (lane_index() == 0) warp_sums[warp_index()] = sum;
  __syncthreads();
  return warp_sum<kWarps>(warp_sums[lane_index() % kWarps]) / width;
}

__global__ void normalize_kernel(NormArgs args) {
  begin_kernel();
  const float* in = args.in + size_t{blockIdx.x} * args.width;
  float* out = args.out + size_t{blockIdx.x} * args.width;
  const float mean = args.bias != nullptr ? row_mean(args.width, [&](int i) { return in[i]; }) : 0;
  const float inverse =
      rsqrtf(row_mean(args.width, [&](int i) { return (in[i] - mean) * (in[i] - mean); }) + args.epsilon);
  for (int i = threadIdx.x; i < args.width; i += kThreads) {
    const float normed = (in[i] - mean) * inverse * args.weights[i] + (args.bias != nullptr ? args.bias[i] : 0);
    out[i] = (normed + (args.accumulate ? out[i] : 0)) * args.scale;
  }
}

__global__ void gate_values_kernel(GateArgs args) {
  begin_kernel();
  const size_t row = blockIdx.x;
  const int i = blockIdx.y * kThreads + threadIdx.x;
  if (i >= args.width) return;
  const float x = args.gates[(row * args.width + i) / args.repeat];
  const float factor = args.activation == Activation::softplus ? softplus(x) : activate(args.activation, x);
  args.out[row * args.width + i] = factor * (args.values != nullptr ? args.values[row * args.value_stride + i] : 1);
}

__global__ void cap_kernel(CapArgs args) {
  begin_kernel();
  float* row = args.values + size_t{blockIdx.x} * args.width;
  if (const int i = blockIdx.y * kThreads + threadIdx.x; i < args.width) row[i] = args.cap * tanhf(row[i] / args.cap);
}

__global__ void scale_kernel(ScaleArgs args) {
  begin_kernel();
  if (const int i = blockIdx.y * kThreads + threadIdx.x; i < args.width)
    args.values[size_t{blockIdx.x} * args.stride + i] *= args.factor;
}

__global__ void resize_kernel(ResizeArgs args) {
  begin_kernel();
  const size_t row = blockIdx.x;
  if (const int i = blockIdx.y * kThreads + threadIdx.x; i < args.out_width)
    args.out[row * args.out_width + i] = i < args.in_width ? args.in[row * args.in_width + i] : 0;
}

}  // namespace

void normalize(const Context& context, const NormArgs& args) {
  context.launch(normalize_kernel, {dim3(args.rows), kThreads}, args);
}

void gate(const Context& context, const GateArgs& args) {
  context.launch(gate_values_kernel, value_grid(args.rows, args.width), args);
}

void cap(const Context& context, const CapArgs& args) {
  context.launch(cap_kernel, value_grid(args.rows, args.width), args);
}

void scale(const Context& context, const ScaleArgs& args) {
  context.launch(scale_kernel, value_grid(args.rows, args.width), args);
}

void resize_rows(const Context& context, const ResizeArgs& args) {
  context.launch(resize_kernel, value_grid(args.rows, args.out_width), args);
}

}  // namespace tidepool::cuda
