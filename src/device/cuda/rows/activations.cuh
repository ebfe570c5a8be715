#pragma once

#include "device/dense_ops.h"

namespace tidepool::cuda {

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }
// SiLU or GELU only.
__device__ inline float activate(Activation activation, float x) {
  return x * sigmoid(sigmoid_argument(activation, x));
}
__device__ inline float softplus(float x) { return fmaxf(x, 0) + log1pf(__expf(-fabsf(x))); }

}  // namespace tidepool::cuda
