#pragma once

#include <optional>
#include <span>

#include "base/thread_pool.h"
#include "device/cuda/runtime/copy_lane.cuh"
#include "device/cuda/runtime/intrinsics.cuh"

namespace tidepool::cuda {

inline constexpr int kCopyBlocks = 128;
inline constexpr int kCopyThreads = 256;

// By a block. All of a thread's loads cross the bus together.
__device__ inline void copy_page(std::byte* to, const std::byte* from, int page_bytes) {
  constexpr int kLoads = 4;
  const int units = page_bytes / sizeof(uint4);
  for (int first = threadIdx.x; first < units; first += kLoads * kCopyThreads) {
    uint4 held[kLoads];
#pragma unroll
    for (int i = 0, at = first; i < kLoads; ++i, at += kCopyThreads) {
      if (at < units) held[i] = reinterpret_cast<const uint4*>(from)[at];
    }
#pragma unroll
    for (int i = 0, at = first; i < kLoads; ++i, at += kCopyThreads) {
      if (at < units) reinterpret_cast<uint4*>(to)[at] = held[i];
    }
  }
}

// Brings pages from pageable memory to the card. Threads gather them in a pinned wave, which one kernel then scatters,
// since a call to the driver takes longer than copying a page.
class PageStager {
 public:
  struct Copy {
    std::byte* to;
    const std::byte* from;
  };

  // It pins its few megabytes at once, before chunks can use up what the system allows.
  PageStager(const Context& context, size_t mailbox_bytes);

  // Pinned, for a kernel to say what it lacks.
  std::byte* mailbox() const { return pinned_.data() + 2 * sizeof(Wave); }
  // In the order of the stream.
  void copy(std::span<const Copy> copies, int page_bytes);

  struct alignas(256) Wave {
    static constexpr int kMostPages = 1024;

    std::byte pages[2 << 20];
    std::byte* places[kMostPages];
  };

 private:
  const Context& context_;
  Buffer pinned_;  // two waves, then the mailbox
  Event scattered_[2];
  int next_wave_ = 0;
  std::optional<ThreadPool> threads_;  // from the first copy on
};

}  // namespace tidepool::cuda
