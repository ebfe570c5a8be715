#pragma once

#include "device/cuda/matmul/weight_layout.cuh"

// What lets a whole row of weights or of inputs share one int8 scale. Each column of the weights is brought halfway, on
// a scale of logarithms, to the mean column's size, and the inputs take the inverse factor. Then both pass through a
// Hadamard transform of each slice, which spreads any outlier over 128 columns. The factors have random signs,
// or the transform would gather a slice's mean in one column.
namespace tidepool::cuda {

inline constexpr float kLargestByte = 127;

// Of a product of two rotated rows, against that of the rows themselves.
inline constexpr float kRotationGain = kSliceColumns;

// A lane has kValues neighbouring columns of a slice, and the lanes beside it have the rest.
template <int kValues>
__device__ void rotate_slice(float (&values)[kValues]) {
#pragma unroll
  for (int distance = 1; distance < kValues; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if ((i & distance) != 0) continue;
      const float other = values[i + distance];
      values[i + distance] = values[i] - other;
      values[i] += other;
    }
  }
#pragma unroll
  for (int distance = 1; distance < kSliceColumns / kValues; distance *= 2) {
    const float sign = (lane_index() & distance) != 0 ? -1 : 1;
#pragma unroll
    for (float& value : values) value = fmaf(sign, value, shuffle_xor(value, distance));
  }
}

// The step of a row whose largest magnitude is this.
__device__ inline float byte_scale(float magnitude) { return fmaxf(magnitude * (1 / kLargestByte), 1e-30F); }

// Four values times `inverse`, rounded.
__device__ inline uint32_t pack_bytes(const float* values, float inverse) {
  const auto low = [&](int i) { return __float_as_uint(fmaf(values[i], inverse, kRounder)); };
  return __byte_perm(__byte_perm(low(0), low(1), 0x40), __byte_perm(low(2), low(3), 0x40), 0x5410);
}

}  // namespace tidepool::cuda
