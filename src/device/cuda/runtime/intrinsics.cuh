#pragma once

#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "device/cuda/runtime/ptx.cuh"

// What all kernels are built from: warps, their reductions, and products and copies on any architecture.
namespace tidepool::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

template <typename T>
__device__ T shuffle(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}
template <typename T>
__device__ T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}
template <typename T>
__device__ T shuffle_up(T value, int distance) {
  return __shfl_up_sync(kAllLanes, value, distance);
}
__device__ inline unsigned ballot(bool predicate) { return __ballot_sync(kAllLanes, predicate); }
__device__ inline void sync_warp() { __syncwarp(); }
// Warps 2i and 2i + 1 wait for each other, in a block of up to eight.
__device__ inline void sync_warp_pair() { named_barrier<2 * kWarpSize>(1 + warp_index() / 2); }

// A barrier among a block's first threads, which no others may call.
template <int kThreads>
__device__ void sync_first_threads() {
  named_barrier<kThreads>(1);
}

// Over each aligned run of kLanes lanes, all of which get the result.
template <int kLanes = kWarpSize, typename T>
__device__ T warp_sum(T value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}
template <int kLanes = kWarpSize, typename T>
__device__ T warp_max(T value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value = max(value, shuffle_xor(value, mask));
  return value;
}

// The opening of a kernel that has nothing to do ahead of its inputs.
__device__ inline void begin_kernel() {
  let_next_kernel_start();
  wait_for_earlier_kernels();
}

// Two halves in one register, the first in the low bits.
__device__ inline uint32_t as_bits(half2 pair) { return reinterpret_cast<uint32_t&>(pair); }
__device__ inline half2 as_half2(uint32_t bits) { return reinterpret_cast<half2&>(bits); }
__device__ inline uint32_t pack_halves(float first, float second) { return as_bits(__floats2half2_rn(first, second)); }

// c[16][8] += a[16][16] * b[16][8], with f16 inputs. With g = lane / 4 and t = 2 * (lane % 4), a lane holds
//   a: (g, t..t+1), (g+8, t..t+1), (g, t+8..t+9), (g+8, t+8..t+9)
//   b: (t..t+1, g), (t+8..t+9, g)
//   c: (g, t), (g, t+1), (g+8, t), (g+8, t+1)
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if (kHasSm80) {
    mma_m16n8k16(c, a, b0, b1);
  } else {
    mma_m16n8k8(c, a[0], a[1], b0);
    mma_m16n8k8(c, a[2], a[3], b1);
  }
}

// c[16][8] += a[16][32] * b[32][8], with int8 inputs. The layout is the one above, with four bytes for two halves.
__device__ inline void mma(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if (kHasSm80) {
    mma_m16n8k32(c, a, b0, b1);
  } else {
    mma_m8n8k16(c[0], c[1], a[0], b0);
    mma_m8n8k16(c[2], c[3], a[1], b0);
    mma_m8n8k16(c[0], c[1], a[2], b1);
    mma_m8n8k16(c[2], c[3], a[3], b1);
  }
}

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in a float's lowest bits

// Without waiting for a load.
__device__ inline void add_four(float4* to, float4 values) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(to, values);
#else
  atomicAdd(&to->x, values.x), atomicAdd(&to->y, values.y), atomicAdd(&to->z, values.z), atomicAdd(&to->w, values.w);
#endif
}

// Starts copying 16 aligned bytes from global to shared memory; sm_75 copies them at once.
__device__ inline void copy_async(void* shared, const void* global) {
  if (kHasSm80) {
    cp_async(shared, global);
  } else {
    *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
  }
}

// Closes this thread's group of copies.
__device__ inline void commit_copies() {
  if (kHasSm80) cp_async_commit_group();
}

// Waits for all but this thread's last kPending groups. Other threads see the bytes after a barrier.
template <int kPending>
__device__ void wait_for_copies() {
  if (kHasSm80) cp_async_wait_group<kPending>();
}

// Of this lane's value and those of the lanes below.
template <typename T>
__device__ T inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = shuffle_up(value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// An unsigned key that sorts like the number, with NaN as minus infinity; and the number again.
__device__ inline uint32_t ordered_key(float number) {
  const uint32_t bits = __float_as_uint(fmaxf(number, -INFINITY) + 0);  // which also rules out minus zero
  return (bits & 0x80000000) != 0 ? ~bits : bits | 0x80000000;
}
__device__ inline float number_of(uint32_t key) {
  return __uint_as_float((key & 0x80000000) != 0 ? key & 0x7fffffff : ~key);
}

}  // namespace tidepool::cuda
