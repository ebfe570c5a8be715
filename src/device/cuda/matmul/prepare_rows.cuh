#pragma once

#include "device/cuda/matmul/matrix.cuh"
#include "device/cuda/matmul/tile_product.cuh"
#include "device/cuda/runtime/half_range.cuh"

// The inputs of a product with several rows, on their way to f16.
namespace tidepool::cuda {

inline constexpr int kPrepareThreads = 512;
inline constexpr int kSliceRuns = kSliceColumns / kRunColumns;

// Eight columns of a row.
struct Run {
  float at[kRunColumns];

  // Zeros past the row's end, or if there is no row.
  __device__ static Run load(const float* row, int inputs, int index) {
    if (row == nullptr || index * kRunColumns >= inputs) return {};
    const float4 a = reinterpret_cast<const float4*>(row)[2 * index],
                 b = reinterpret_cast<const float4*>(row)[2 * index + 1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  __device__ uint4 halves(float scale) const {
    const float inverse = half_scale_inverse(scale);
    const auto pair = [&](int i) { return pack_halves(at[i] * inverse, at[i + 1] * inverse); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

// So many blocks to a row give each thread one run, which is soonest done. Each of them reads the whole row for its
// scale, so many rows are quicker with one.
inline int blocks_for_row(int inputs) { return ceil_div(inputs, kRunColumns * kPrepareThreads); }

// The row blockIdx.x, after its norm if it has one. The first `blocks` along y share it.
class InputRow {
 public:
  // By the whole block. It waits for earlier kernels.
  __device__ InputRow(const MatmulArgs& args, int inputs, int blocks)
      : in_(args.in + size_t{blockIdx.x} * inputs), gains_(args.norm), inputs_(inputs), blocks_(blocks) {
    constexpr int kWarps = kPrepareThreads / kWarpSize;
    __shared__ float3 of_warps[kWarps];
    first_gains_ = load(gains_, first_index());
    const float largest_gain = gains_ == nullptr ? 1 : warp_max(measure(gains_).y);
    wait_for_earlier_kernels();

    first_values_ = load(in_, first_index());
    const float2 own = measure(in_);
    const float3 of_warp{warp_sum(own.x), warp_max(own.y), largest_gain};
    if (lane_index() == 0) of_warps[warp_index()] = of_warp;
    __syncthreads();
    const float3 other = of_warps[lane_index() % kWarps];
    inverse_rms_ = gains_ == nullptr ? 1 : rsqrtf(warp_sum<kWarps>(other.x) / inputs + args.epsilon);
    scale_ = half_scale(warp_max<kWarps>(other.y) * inverse_rms_ * warp_max<kWarps>(other.z));
  }

  __device__ float scale() const { return scale_; }

  // Whole warps call visit(index, run), with zeros up to the end of the last stage.
  template <typename Visit>
  __device__ void for_each_run(const Visit& visit) const {
    static_assert(kStageEntries % kWarpSize == 0);
    Run values = first_values_, gains = first_gains_;
    for (int index = first_index(); index < round_up(inputs_ / kRunColumns, kStageEntries);) {
      for (int i = 0; i < kRunColumns && gains_ != nullptr; ++i)
        values.at[i] = values.at[i] * inverse_rms_ * gains.at[i];
      visit(index, values);
      index += blocks_ * kPrepareThreads;
      values = load(in_, index), gains = load(gains_, index);
    }
  }

 private:
  __device__ static int first_index() { return blockIdx.y * kPrepareThreads + threadIdx.x; }

  __device__ Run load(const float* row, int index) const { return Run::load(row, inputs_, index); }

  // The sum of squares and the largest magnitude of this thread's share of a row.
  __device__ float2 measure(const float* row) const {
    constexpr int kLoads = 4;  // in flight
    float squares = 0, largest = 0;
    for (int first = threadIdx.x; first < inputs_ / 4; first += kLoads * kPrepareThreads) {
#pragma unroll
      for (int i = first; i < first + kLoads * kPrepareThreads; i += kPrepareThreads) {
        const float4 x = i < inputs_ / 4 ? reinterpret_cast<const float4*>(row)[i] : float4{};
        squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
        largest = fmaxf(largest, magnitude_of(x));
      }
    }
    return {squares, largest};
  }

  const float* in_;
  const float* gains_;
  int inputs_;
  int blocks_;
  Run first_values_, first_gains_;
  float inverse_rms_;
  float scale_;
};

}  // namespace tidepool::cuda
