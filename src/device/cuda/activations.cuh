#pragma once

namespace tidepool::cuda {

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }
__device__ inline float softplus(float x) { return fmaxf(x, 0) + log1pf(__expf(-fabsf(x))); }

}  // namespace tidepool::cuda
