#pragma once

#include "device/cuda/runtime/intrinsics.cuh"

// Radix selection within one block.
namespace tidepool::cuda {

inline constexpr int kSelectThreads = 1024;

namespace radix {

inline constexpr int kBits = 8;
inline constexpr int kBins = 1 << kBits;

// The keys that begin with `prefix` number `equal`, and `wanted` of them are kept, as are all larger ones.
struct Cut {
  uint32_t prefix;
  int wanted;
  int equal;
};

// One warp extends the cut by a digit, and empties the histogram for the next.
__device__ inline void narrow(int* histogram, int shift, Cut& cut) {
  constexpr int kLaneBins = kBins / kWarpSize;
  const Cut old = cut;
  const int top = kBins - 1 - lane_index() * kLaneBins;
  int counts[kLaneBins];
  int total = 0;
#pragma unroll
  for (int i = 0; i < kLaneBins; ++i) {
    total += counts[i] = histogram[top - i];
    histogram[top - i] = 0;
  }
  int wanted = old.wanted - (inclusive_sum(total) - total);
  sync_warp();
#pragma unroll
  for (int i = 0; i < kLaneBins; ++i) {
    if (wanted > 0 && wanted <= counts[i])
      cut = {old.prefix | static_cast<uint32_t>(top - i) << shift, wanted, counts[i]};
    wanted -= counts[i];
  }
}

// The sums of `counts` over all earlier threads.
__device__ inline int2 count_earlier(int2 counts) {
  __shared__ int2 warp_totals[kSelectThreads / kWarpSize];
  const int2 within = {inclusive_sum(counts.x), inclusive_sum(counts.y)};
  if (lane_index() == kWarpSize - 1) warp_totals[warp_index()] = within;
  __syncthreads();
  const int2 other = lane_index() < warp_index() ? warp_totals[lane_index()] : int2{0, 0};
  return {warp_sum(other.x) + within.x - counts.x, warp_sum(other.y) + within.y - counts.y};
}

}  // namespace radix

// Calls emit(place, item) for the `keep` items with the largest keys, of which there must be that many, all at most
// `largest_key`. for_each(least, visit) calls visit(item, key) for this thread's items, and may skip keys below
// `least`. Places follow the order of threads and then that of the visits, and ties go to the later item.
template <typename ForEach, typename Emit>
__device__ void keep_largest(int keep, uint32_t largest_key, const ForEach& for_each, const Emit& emit) {
  using namespace radix;
  __shared__ int histogram[kBins + 1];  // keys without the prefix go to the last bin, which costs less than a branch
  __shared__ Cut shared_cut;
  Cut cut{0, keep, 0};
  if (threadIdx.x < kBins) histogram[threadIdx.x] = 0;
  if (threadIdx.x == 0) shared_cut = cut;
  __syncthreads();

  // Later digits do not matter once every key with the prefix is kept.
  for (int shift = (31 - __clz(largest_key | 1)) / kBits * kBits; shift >= 0 && cut.wanted != cut.equal;
       shift -= kBits) {
    for_each(cut.prefix,
             [&](int /*item*/, uint32_t key) { atomicAdd(&histogram[min((key ^ cut.prefix) >> shift, kBins)], 1); });
    __syncthreads();
    if (warp_index() == 0) narrow(histogram, shift, shared_cut);
    __syncthreads();
    cut = shared_cut;
  }

  int2 own = {0, 0};  // above the cut, and on it
  for_each(cut.prefix, [&](int /*item*/, uint32_t key) {
    own.x += key > cut.prefix ? 1 : 0;
    own.y += key == cut.prefix ? 1 : 0;
  });
  const int2 earlier = count_earlier(own);
  if (own.x + own.y == 0) return;
  int ties_to_drop = cut.equal - cut.wanted - earlier.y;
  int place = earlier.x + max(0, -ties_to_drop);
  for_each(cut.prefix, [&](int item, uint32_t key) {
    if (key > cut.prefix || (key == cut.prefix && ties_to_drop-- <= 0)) emit(place++, item);
  });
}

}  // namespace tidepool::cuda
