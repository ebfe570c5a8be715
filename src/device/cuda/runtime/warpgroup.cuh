#pragma once

#include <type_traits>

#include "device/cuda/runtime/intrinsics.cuh"

// What only Hopper has, in a build for sm_90a. Products by four warps at once run in the background, and read the right
// operand from shared memory once for all four.
namespace tidepool::cuda {

inline constexpr int kWarpgroupThreads = 4 * kWarpSize;

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWarpgroups = false;
#else
inline constexpr bool kHasWarpgroups = true;
#define TIDEPOOL_WARPGROUPS 1

// A barrier in shared memory. It opens when so many have arrived and all the bytes that they expected are there, and
// then begins its next lap.
class Gate {
 public:
  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\nfence.proxy.async.shared::cta;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // At this gate's twin in a block of the cluster.
  __device__ void arrive_in_block(int rank) {
    asm volatile(
        "{\n.reg .b32 twin;\nmapa.shared::cluster.u32 twin, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [twin];\n}" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }
  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Until it has opened in a lap of this parity. The lap before the first counts as over.
  __device__ void wait(int parity) {
    asm volatile(
        "{\n.reg .pred open;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1;\n"
        "@!open bra AGAIN;\n}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

  // Has the copy engine bring expected bytes, aligned to 16 at both ends. Those that are read once leave L2 first.
  __device__ void copy(void* shared, const void* global, int bytes, bool read_once) {
    constexpr uint64_t kEvictFirst = 0x12f0000000000000, kEvictNormal = 0x1000000000000000;
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(this)), "l"(read_once ? kEvictFirst : kEvictNormal)
        : "memory");
  }

  // The same, to that place and this gate's twin in each of the cluster's blocks.
  __device__ void copy_to_cluster(void* shared, const void* global, int bytes, int blocks) {
    if (blocks == 1) return copy(shared, global, bytes, /*read_once=*/false);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
        "%4;" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(this)), "h"(static_cast<uint16_t>((1 << blocks) - 1))
        : "memory");
  }

 private:
  uint64_t state_;
};

// A barrier among all threads of all the cluster's blocks.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Before products that read registers which were written since the last one.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the use of some sums across the calls around it, which it cannot see writing them.
template <int kTiles>
__device__ void hold_back(float (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int kTiles>
__device__ void hold_back(int (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
}

// After a thread's stores to shared memory that products will read, and before the barrier.
__device__ inline void show_stores_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Two warpgroups, of kThreads in all, take turns. Each wait needs one pass by the other.
template <int kThreads>
__device__ void await_turn(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kThreads) : "memory");
}
template <int kThreads>
__device__ void pass_turn(int to_group) {
  asm volatile("bar.arrive %0, %1;" ::"r"(1 + to_group), "n"(kThreads) : "memory");
}

// Names an operand that lies in shared memory as [depth / 8][columns][8 halves]. Adding one moves it by 16 bytes.
__device__ inline uint64_t describe_operand(const void* first, int columns) {
  constexpr uint64_t kColumnGroupStride = 128 / 16;
  return (shared_address(first) & 0x3ffff) >> 4 | columns << 16 | kColumnGroupStride << 32;
}

// The same for one in the 128-byte swizzle, aligned to 1,024 bytes.
__device__ inline uint64_t describe_swizzled(const void* first) {
  constexpr uint64_t kColumnGroupStride = 1024 / 16, kSwizzleOf128Bytes = 1;
  return (shared_address(first) & 0x3ffff) >> 4 | 1 << 16 | kColumnGroupStride << 32 | kSwizzleOf128Bytes << 62;
}

// And for one in the 64-byte swizzle, aligned to 512.
__device__ inline uint64_t describe_panel(const void* first) {
  constexpr uint64_t kColumnGroupStride = 512 / 16, kSwizzleOf64Bytes = 2;
  return (shared_address(first) & 0x3ffff) >> 4 | 1 << 16 | kColumnGroupStride << 32 | kSwizzleOf64Bytes << 62;
}

#define TIDEPOOL_TILE(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define TIDEPOOL_EIGHT_TILES                                                                                  \
  TIDEPOOL_TILE(0), TIDEPOOL_TILE(1), TIDEPOOL_TILE(2), TIDEPOOL_TILE(3), TIDEPOOL_TILE(4), TIDEPOOL_TILE(5), \
      TIDEPOOL_TILE(6), TIDEPOOL_TILE(7)
#define TIDEPOOL_EIGHT_SUMS                                                                                          \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%" \
  "30,%31}"

// c[16][8 * kTiles] += a[16][16] * b in each warp, with its own `a` and the layout of mma().
template <int kTiles>
__device__ void start_product(float (&c)[kTiles][4], const uint32_t (&a)[4], uint64_t b) {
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
  } else if constexpr (kTiles == 6) {
    TIDEPOOL_PRODUCT(48,
                     "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23}, "
                     "{%24,%25,%26,%27}, %28",
                     TIDEPOOL_TILE(0), TIDEPOOL_TILE(1), TIDEPOOL_TILE(2), TIDEPOOL_TILE(3), TIDEPOOL_TILE(4),
                     TIDEPOOL_TILE(5));
  } else if constexpr (kTiles == 8) {
    TIDEPOOL_PRODUCT(64, TIDEPOOL_EIGHT_SUMS ", {%32,%33,%34,%35}, %36", TIDEPOOL_EIGHT_TILES);
  } else {
    TIDEPOOL_PRODUCT(32, "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20",
                     TIDEPOOL_TILE(0), TIDEPOOL_TILE(1), TIDEPOOL_TILE(2), TIDEPOOL_TILE(3));
  }
#undef TIDEPOOL_PRODUCT
}

// The same with the left operand in shared memory too. Unless it `adds`, it overwrites the sums.
__device__ inline void start_product(float (&c)[8][4], uint64_t a, uint64_t b, bool adds) {
  asm volatile(
      "{\n.reg .pred adds;\nsetp.ne.b32 adds, %34, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 " TIDEPOOL_EIGHT_SUMS ", %32, %33, adds, 1, 1, 0, 0;\n}"
      : TIDEPOOL_EIGHT_TILES
      : "l"(a), "l"(b), "r"(adds ? 1 : 0));
}

// The same for 256 columns and 32 bytes of depth: of int8 if the sums are integers, and else of f16.
template <typename Sum>
__device__ void start_product(Sum (&c)[32][4], uint64_t a, uint64_t b, bool adds) {
#define TIDEPOOL_ALL_SUMS                                                                              \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"                    \
  "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,"           \
  "%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,"           \
  "%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,"           \
  "%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109," \
  "%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127}"
#define TIDEPOOL_4(kind, i) kind(c[i][0]), kind(c[i][1]), kind(c[i][2]), kind(c[i][3])
#define TIDEPOOL_16(kind, i) \
  TIDEPOOL_4(kind, i), TIDEPOOL_4(kind, i + 1), TIDEPOOL_4(kind, i + 2), TIDEPOOL_4(kind, i + 3)
#define TIDEPOOL_64(kind, i) \
  TIDEPOOL_16(kind, i), TIDEPOOL_16(kind, i + 4), TIDEPOOL_16(kind, i + 8), TIDEPOOL_16(kind, i + 12)
#define TIDEPOOL_PRODUCT(kind, shape, options)                                                        \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, %130, 0;\nwgmma.mma_async.sync.aligned." shape \
               " " TIDEPOOL_ALL_SUMS ", %128, %129, adds" options ";\n}"                              \
               : TIDEPOOL_64(kind, 0), TIDEPOOL_64(kind, 16)                                          \
               : "l"(a), "l"(b), "r"(adds ? 1 : 0))
  if constexpr (std::is_same_v<Sum, int>) {
    TIDEPOOL_PRODUCT("+r", "m64n256k32.s32.s8.s8", "");
  } else {
    TIDEPOOL_PRODUCT("+f", "m64n256k16.f32.f16.f16", ", 1, 1, 0, 0");
  }
#undef TIDEPOOL_PRODUCT
#undef TIDEPOOL_64
#undef TIDEPOOL_16
#undef TIDEPOOL_4
#undef TIDEPOOL_ALL_SUMS
}

#undef TIDEPOOL_EIGHT_SUMS
#undef TIDEPOOL_EIGHT_TILES
#undef TIDEPOOL_TILE
#endif

}  // namespace tidepool::cuda
