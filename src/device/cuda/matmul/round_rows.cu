#include "device/cuda/matmul/round_rows.cuh"

#include "device/cuda/matmul/prepare_rows.cuh"
#include "device/cuda/matmul/rotation.cuh"

// Grid: rows.
namespace tidepool::cuda {
namespace {

constexpr int kThreadRuns = 4;
constexpr int kMaxThreads = kMaxRotatedColumns / kRunColumns / kThreadRuns;

__global__ void __maxnreg__(40) round_to_halves(MatmulArgs args, int inputs, RoundedRows out) {
  let_next_kernel_start();
  const InputRow row(args, inputs, 1);
  if (threadIdx.x == 0) out.scales[blockIdx.x] = row.scale();
  row.for_each_run([&](int index, const Run& run) {
    if (index * kRunColumns >= padded_inputs(inputs)) return;
    const int within = entry_in_slice(index % kSliceRuns / kGroupRuns, index % kGroupRuns);
    out.values.at(blockIdx.x, index / kSliceRuns * kSliceRuns + within) = run.halves(row.scale());
  });
}

__global__ void __launch_bounds__(kMaxThreads)
    round_to_bytes(MatmulArgs args, int inputs, const float* column_factors, RoundedRows out) {
  __shared__ float2 of_warps[kMaxThreads / kWarpSize];
  begin_kernel();
  const auto index_of = [&](int i) { return static_cast<int>(i * blockDim.x + threadIdx.x); };
  Run runs[kThreadRuns];
#pragma unroll
  for (int i = 0; i < kThreadRuns; ++i) runs[i] = Run::load(args.in + size_t{blockIdx.x} * inputs, inputs, index_of(i));

  float squares = 0, largest = 0;
#pragma unroll
  for (int i = 0; i < kThreadRuns; ++i) {
    float(&values)[kRunColumns] = runs[i].at;
    const Run factors = Run::load(column_factors, inputs, index_of(i)),
              gains = Run::load(args.norm, inputs, index_of(i));
#pragma unroll
    for (int j = 0; j < kRunColumns; ++j) {
      squares += values[j] * values[j];
      values[j] *= half_scale_inverse(factors.at[j]) * (args.norm == nullptr ? 1 : gains.at[j]);
    }
    rotate_slice(values);
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
  }
  const float2 of_warp{warp_sum(squares), warp_max(largest)};
  if (lane_index() == 0) of_warps[warp_index()] = of_warp;
  __syncthreads();
  const float2 other = lane_index() * kWarpSize < blockDim.x ? of_warps[lane_index()] : float2{};
  const float scale = byte_scale(warp_max(other.y));
  const float inverse_rms = args.norm == nullptr ? 1 : rsqrtf(warp_sum(other.x) / inputs + args.epsilon);
  if (threadIdx.x == 0) out.scales[blockIdx.x] = scale * inverse_rms;

  const float inverse = __fdividef(1, scale);
#pragma unroll
  for (int i = 0; i < kThreadRuns; ++i) {
    const int index = index_of(i);
    if (index * kRunColumns >= padded_inputs(inputs)) break;
    const int within = entry_in_slice(index % kSliceRuns / kGroupRuns, index % kGroupRuns / 2);
    auto* halves = reinterpret_cast<uint2*>(&out.values.at(blockIdx.x, index / kSliceRuns * kSliceRuns / 2 + within));
    halves[index % 2] = {pack_bytes(runs[i].at, inverse), pack_bytes(runs[i].at + 4, inverse)};
  }
}

}  // namespace

void round_rows(const Context& context, const MatmulArgs& args, Precision precision, const RoundedRows& out) {
  const PackedParts& matrix = parts_of(args.matrix);
  if (precision == Precision::f16)
    return context.launch(round_to_halves, {args.rows, kPrepareThreads}, args, matrix.inputs, out);
  const int threads = round_up(padded_inputs(matrix.inputs) / kRunColumns / kThreadRuns, kWarpSize);
  context.launch(round_to_bytes, {args.rows, threads}, args, matrix.inputs, matrix.column_factors, out);
}

}  // namespace tidepool::cuda
