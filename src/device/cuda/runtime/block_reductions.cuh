#pragma once

#include "device/cuda/runtime/intrinsics.cuh"

// Over a value from each of a block's kThreads, all of which get the result. Absent warps count as zero.
namespace tidepool::cuda {

template <int kThreads, typename T, typename Reduce>
__device__ T over_block(T own, const Reduce& over_warp) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ T of_warps[kWarps];
  own = over_warp(own);
  __syncthreads();
  if (lane_index() == 0) of_warps[warp_index()] = own;
  __syncthreads();
  return over_warp(kWarps == kWarpSize || lane_index() < kWarps ? of_warps[lane_index()] : T{});
}

template <int kThreads, typename T>
__device__ T block_sum(T own) {
  return over_block<kThreads>(own, [](T value) { return warp_sum(value); });
}

template <int kThreads, typename T>
__device__ T block_max(T own) {
  return over_block<kThreads>(own, [](T value) { return warp_max(value); });
}

}  // namespace tidepool::cuda
