#pragma once

#include "device/cuda/runtime/intrinsics.cuh"

// Tensor cores multiply f16, whose range real activations outgrow. So values are divided by a power of two before they
// are rounded, which changes no digit, and the f32 sums are multiplied by it.
namespace tidepool::cuda {

// The divisor for values whose largest magnitude is this. It is 1 for all usual sizes, and kernels then skip the work.
__device__ inline float half_scale(float magnitude) {
  constexpr int kMantissaBits = 23;
  constexpr int kLeastExponent = 127 - 60;  // so that a residual stream can be divided by the scale too
  if (magnitude == 0 || (magnitude >= 0x1p-10F && magnitude < 0x1p15F)) return 1;
  return __int_as_float(max((__float_as_int(magnitude) >> kMantissaBits) - 14, kLeastExponent) << kMantissaBits);
}

// Exactly, and without a division.
__device__ inline float half_scale_inverse(float scale) {
  return __int_as_float(2 * __float_as_int(1.0F) - __float_as_int(scale));
}

__device__ inline float magnitude_of(const float4& x) {
  return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
}

// Atomically. Floats without a sign are ordered as their bits are.
__device__ inline void raise_magnitude(float* magnitude, float to) {
  atomicMax(reinterpret_cast<int*>(magnitude), __float_as_int(to));
}

}  // namespace tidepool::cuda
