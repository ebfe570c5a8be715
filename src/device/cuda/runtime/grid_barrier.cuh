#pragma once

#include "device/cuda/runtime/intrinsics.cuh"

// A barrier among the blocks of a persistent kernel. No one can promise that all of a grid runs at once: another stream
// or program may hold some SMs. So only the blocks that answer a roll call in time take part, and they share all the
// work.
namespace tidepool::cuda {

// In global memory; zero between launches.
struct BarrierCounters {
  unsigned roll;  // the answers so far. Once it is closed, the high half holds those that count.
  unsigned arrivals;
  unsigned departures;
};

// In shared memory. The block's first thread does the talking.
class GridBarrier {
 public:
  __device__ void call_roll(BarrierCounters* counters) {
    constexpr int kPatience = 128;  // readings, of about half a microsecond
    const unsigned answer = atomicAdd(&counters->roll, 1);
    unsigned roll = answer + 1;
    for (int readings = 0; roll < gridDim.x; ++readings) {
      if (readings >= kPatience) atomicCAS(&counters->roll, roll, roll << kHalf | roll);
      roll = read_count(&counters->roll);
    }
    counters_ = counters;
    arrivals_ = 0;
    rank_ = static_cast<int>(answer);
    size_ = static_cast<int>(roll == gridDim.x ? roll : roll >> kHalf);
  }

  __device__ int rank() const { return rank_; }  // not below the size, in a block that came too late
  __device__ int size() const { return size_; }

  // The two halves of a barrier, each by all threads.
  __device__ void arrive() {
    __syncthreads();
    if (threadIdx.x > 0) return;
    count_up(&counters_->arrivals);
    arrivals_ += size_;
  }
  __device__ void wait_for_all() const {
    while (threadIdx.x == 0 && arrivals_ > 0 && read_count(&counters_->arrivals) < arrivals_) {
    }
    __syncthreads();
  }

  // Every block of the grid, with no arrival pending.
  __device__ void depart() {
    if (atomicInc(&counters_->departures, gridDim.x - 1) == gridDim.x - 1) counters_->roll = counters_->arrivals = 0;
  }

 private:
  static constexpr int kHalf = 16;

  BarrierCounters* counters_;
  unsigned arrivals_;  // that the latest barrier takes
  int rank_;
  int size_;
};

}  // namespace tidepool::cuda
