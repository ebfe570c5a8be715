#pragma once

#include "device/cuda/matrix.cuh"

// The inputs of a product with several rows, on their way to f16.
namespace tidepool::cuda {

inline constexpr int kPrepareThreads = 512;
inline constexpr int kSliceRuns = kSliceColumns / kRunColumns;

__device__ inline float inverse_rms(const float4* row, int inputs, float epsilon) {
  constexpr int kWarps = kPrepareThreads / kWarpSize;
  __shared__ float warp_squares[kWarps];
  float squares = 0;
  for (int first = threadIdx.x; first < inputs / 4; first += 4 * kPrepareThreads) {
#pragma unroll
    for (int i = first; i < first + 4 * kPrepareThreads; i += kPrepareThreads) {
      const float4 x = i < inputs / 4 ? row[i] : float4{};
      squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    }
  }
  squares = warp_sum(squares);
  if (lane_index() == 0) warp_squares[warp_index()] = squares;
  __syncthreads();
  return rsqrtf(warp_sum<kWarps>(warp_squares[lane_index() % kWarps]) / inputs + epsilon);
}

// Normalises the input and rounds it to f16. A thread takes one run, and store(run, halves) puts it away.
template <typename Store>
__device__ void prepare_row(const MatmulArgs& args, int inputs, const Store& store) {
  const size_t row = blockIdx.x;
  const int run = blockIdx.y * kPrepareThreads + threadIdx.x;
  const bool inside = run * kRunColumns < inputs;
  const auto* in = reinterpret_cast<const float4*>(args.in + row * inputs);
  float4 gains[2] = {{1, 1, 1, 1}, {1, 1, 1, 1}};
  float4 values[2] = {};
  for (int i = 0; i < 2 && inside && args.norm != nullptr; ++i)
    gains[i] = reinterpret_cast<const float4*>(args.norm)[2 * run + i];
  wait_for_earlier_kernels();
  for (int i = 0; i < 2 && inside; ++i) values[i] = in[2 * run + i];
  const float scale = args.norm == nullptr ? 1 : inverse_rms(in, inputs, args.epsilon);

  const auto pack = [scale](const float4& x, const float4& gain) {
    return uint2{pack_halves_saturating(x.x * scale * gain.x, x.y * scale * gain.y),
                 pack_halves_saturating(x.z * scale * gain.z, x.w * scale * gain.w)};
  };
  const uint2 first = pack(values[0], gains[0]);
  const uint2 second = pack(values[1], gains[1]);
  store(run, uint4{first.x, first.y, second.x, second.y});
}

inline Grid prepare_grid(const MatmulArgs& args) {
  return {dim3(args.rows, ceil_div(args.matrix->inputs(), kRunColumns * kPrepareThreads)), kPrepareThreads};
}

}  // namespace tidepool::cuda
