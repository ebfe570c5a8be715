#pragma once

#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

// The warp's width and every instruction that differs between architectures.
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
__device__ inline void sync_warp_pair() { asm volatile("bar.sync %0, 64;" ::"r"(1 + warp_index() / 2) : "memory"); }

// A barrier among a block's first threads, which no others may call.
template <int kThreads>
__device__ void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// Whoever sees the new count with read_count() also sees what this thread's block wrote before its last barrier.
__device__ inline void count_up(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
__device__ inline unsigned read_count(const unsigned* counter) {
  unsigned count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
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

// Returns once earlier kernels have ended. Read what they wrote through plain pointers: a load through __ldg or
// `const __restrict__` may be moved above this call.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, the next kernel may run as far as its own wait.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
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

// (value & mask) | other in one instruction; left alone, the compiler spends one on each constant.
__device__ inline uint32_t and_or(uint32_t value, uint32_t mask, uint32_t other) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(other));
  return result;
}

// Bytes of eight, by the low four nibbles. Unlike __byte_perm it spends nothing on masking those: a nibble from 8 up
// gives its byte's top bit, eight times over.
__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t nibbles) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(nibbles));
  return result;
}

// Keeps the compiler from working a value out again in a later loop, which it does to save registers.
__device__ inline uint32_t computed_here(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// sum + shorts . bytes, over four signed 16-bit numbers and four unsigned 8-bit ones.
__device__ inline int add_dot(int sum, uint32_t first_shorts, uint32_t last_shorts, uint32_t bytes) {
  asm("dp2a.lo.s32.u32 %0, %1, %3, %0;\n"
      "dp2a.hi.s32.u32 %0, %2, %3, %0;"
      : "+r"(sum)
      : "r"(first_shorts), "r"(last_shorts), "r"(bytes));
  return sum;
}

// Loads weights, which are read once and so are kept out of L1.
__device__ inline uint4 load_once(const uint4* from) {
  uint4 value;
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
      : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
      : "l"(from));
  return value;
}
__device__ inline uint32_t load_once(const uint32_t* from) {
  uint32_t value;
  asm("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}

// One thread asks for a run of bytes, aligned to 16 at both ends, to be brought into L2. It does nothing before sm_90.
__device__ inline void prefetch_run([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// c[16][8] += a[16][16] * b[16][8], with f16 inputs. With g = lane / 4 and t = 2 * (lane % 4), a lane holds
//   a: (g, t..t+1), (g+8, t..t+1), (g, t+8..t+9), (g+8, t+8..t+9)
//   b: (t..t+1, g), (t+8..t+9, g)
//   c: (g, t), (g, t+1), (g+8, t), (g+8, t+1)
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};\n"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

// c[16][8] += a[16][32] * b[32][8], with int8 inputs. The layout is the one above, with four bytes for two halves.
__device__ inline void mma(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(i < 2 ? b0 : b1));
  }
#endif
}

__device__ inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ inline void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

inline constexpr float kLog2E = 1.4426950408889634F;

// One instruction each; subnormal numbers count as zero.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Four 8 x 8 matrices of halves from shared memory. Lane 8m + r names row r of matrix m, and out[m] gets that
// matrix's (g, t..t+1), or (t..t+1, g) if transposed.
__device__ inline void load_matrices(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}
__device__ inline void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

// Starts copying 16 aligned bytes from global to shared memory; sm_75 copies them at once.
__device__ inline void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

// Closes this thread's group of copies.
__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's last kPending groups. Other threads see the bytes after a barrier.
template <int kPending>
__device__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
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
