#pragma once

#include "device/cuda/runtime/intrinsics.cuh"
#include "device/page_format.h"

// The rotation of page_format.h. A lane holds the kCount values from `dimension` on, and a run lies in adjacent lanes.
namespace tidepool::cuda {

template <int kCount>
__device__ void flip_and_scale(int dimension, float scale, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= rotation_flips(dimension + i) ? -scale : scale;
}

template <int kCount>
__device__ void hadamard(int run, float (&values)[kCount]) {
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & distance) != 0) continue;
      const float sum = values[i] + values[i + distance];
      values[i + distance] = values[i] - values[i + distance];
      values[i] = sum;
    }
  }
  for (int mask = 1; mask < run / kCount; mask *= 2) {
    const float sign = (lane_index() & mask) != 0 ? -1 : 1;
#pragma unroll
    for (float& value : values) value = shuffle_xor(value, mask) + sign * value;
  }
}

template <int kCount>
__device__ void rotate(int head_size, int dimension, float scale, float (&values)[kCount]) {
  flip_and_scale(dimension, scale * rsqrtf(rotation_size(head_size)), values);
  hadamard(rotation_size(head_size), values);
}

template <int kCount>
__device__ void rotate_back(int head_size, int dimension, float (&values)[kCount]) {
  hadamard(rotation_size(head_size), values);
  flip_and_scale(dimension, rsqrtf(rotation_size(head_size)), values);
}

}  // namespace tidepool::cuda
