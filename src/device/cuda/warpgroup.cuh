#pragma once

#include "device/cuda/intrinsics.cuh"

// Hopper's products by four warps at once. They run in the background, and read the right operand from shared memory
// once for all four.
namespace tidepool::cuda {

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(MMA)
#define TIDEPOOL_WARPGROUPS 1

// Between a thread's writes to shared memory and the barrier after which products read them.
__device__ inline void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Before products that read registers which were written since the last one.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Names a right operand that lies in shared memory as [depth / 8][columns][8 halves]. Adding one moves it by 16 bytes.
__device__ inline uint32_t describe_operand(const uint4* first, int columns) {
  return (shared_address(first) & 0x3ffff) >> 4 | columns << 16;
}

// As kTiles calls of mma(), each warp with its own `a`.
template <int kTiles>
__device__ void start_product(float (&c)[kTiles][4], const uint32_t (&a)[4], uint32_t operand) {
  uint64_t b;  // its upper half says that groups of eight columns lie 128 bytes apart
  asm("mov.b64 %0, {%1, 8};" : "=l"(b) : "r"(operand));
#define TIDEPOOL_TILE(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define TIDEPOOL_PRODUCT(columns, operands, ...)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 " operands ", 1, 1, 1, 0;" \
               : __VA_ARGS__                                                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  if constexpr (kTiles == 1) {
    TIDEPOOL_PRODUCT(8, "{%0,%1,%2,%3}, {%4,%5,%6,%7}, %8", TIDEPOOL_TILE(0));
  } else if constexpr (kTiles == 2) {
    TIDEPOOL_PRODUCT(16, "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12", TIDEPOOL_TILE(0), TIDEPOOL_TILE(1));
  } else if constexpr (kTiles == 3) {
    TIDEPOOL_PRODUCT(24, "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11}, {%12,%13,%14,%15}, %16", TIDEPOOL_TILE(0),
                     TIDEPOOL_TILE(1), TIDEPOOL_TILE(2));
  } else {
    TIDEPOOL_PRODUCT(32, "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20",
                     TIDEPOOL_TILE(0), TIDEPOOL_TILE(1), TIDEPOOL_TILE(2), TIDEPOOL_TILE(3));
  }
#undef TIDEPOOL_PRODUCT
#undef TIDEPOOL_TILE
}
#endif

}  // namespace tidepool::cuda
