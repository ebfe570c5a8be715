#include <gtest/gtest.h>

#include <vector>

#include "base/error.h"
#include "device/cuda/runtime/context.cuh"
#include "device/cuda/runtime/grid_barrier.cuh"

// Kernels with the faults that the emulator is there to find, most of which a card lets pass.
namespace tidepool::cuda {
namespace {

constexpr int kThreads = 2 * kWarpSize;

// Runs a kernel on an array that has a zero for each thread of a block, and returns that.
template <typename... Arguments>
std::vector<int> run(void (*kernel)(int*, Arguments...), const Grid& grid, Arguments... arguments) {
  const Context context(0);
  const Buffer values = context.allocate(kThreads * sizeof(int));
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(values.data(), 0, values.bytes(), context.stream()));
  context.launch(kernel, grid, values.data<int>(), arguments...);
  return read_back(context, values.data<int>(), kThreads);
}

__global__ void write_global(int* values, int shift) { values[threadIdx.x + shift] = 1; }

__global__ void write_shared(int* values, int static_shift, int dynamic_shift) {
  __shared__ int fixed[kThreads];
  extern __shared__ int sized[];
  values[threadIdx.x] = fixed[threadIdx.x + static_shift] = sized[threadIdx.x + dynamic_shift] = 1;
}

__global__ void read_four(int* values, int first) { values[0] = reinterpret_cast<uint4*>(values + first)->w; }

TEST(EmulatorDeathTest, StopsAtAccessesOutOfBoundsOrOutOfLine) {
  const Grid grid{1, kThreads, kThreads * sizeof(int)};
  EXPECT_EQ(run(write_shared, grid, 0, 0), std::vector(kThreads, 1));
  EXPECT_DEATH(run(write_global, grid, 1), "buffer-overflow.*write_global");
  EXPECT_DEATH(run(write_shared, grid, 1, 0), "buffer-overflow.*write_shared");
  EXPECT_DEATH(run(write_shared, grid, 0, 1), "buffer-overflow.*write_shared");
  EXPECT_DEATH(run(read_four, grid, 2), "misaligned");
}

TEST(EmulatorDeathTest, CountsStaticAndDynamicSharedMemoryTogether) {
  const size_t room = Context(0).max_shared_bytes() - kThreads * sizeof(int);
  EXPECT_EQ(run(write_shared, {1, kThreads, room}, 0, 0), std::vector(kThreads, 1));
  EXPECT_DEATH(run(write_shared, {1, kThreads, room + 1}, 0, 0), "bytes of shared memory");
}

__global__ void wait_apart(int* /*values*/) { threadIdx.x == 0 ? __syncthreads() : sync_warp(); }

TEST(EmulatorDeathTest, StopsAtADeadlock) { EXPECT_DEATH(run(wait_apart, {1, kThreads}), "deadlock"); }

TEST(EmulatorTest, RefusesGridsThatACardWould) {
  EXPECT_THROW(run(write_global, {0, kThreads}, 0), Error);
  EXPECT_THROW(run(write_global, {dim3(1, 1 << 16), kThreads}, 0), Error);
  EXPECT_THROW(run(write_global, {1, dim3(kThreads, 17)}, 0), Error);
}

enum class Wait : uint8_t { rightly, not_at_all };

__global__ void read_other_warp(int* values, Wait wait) {
  __shared__ int written[kThreads];
  written[threadIdx.x] = 1;
  if (wait == Wait::rightly) __syncthreads();
  values[threadIdx.x] = written[threadIdx.x ^ kWarpSize];
}

TEST(EmulatorTest, AMissingBarrierGivesAWrongResult) {
  EXPECT_EQ(run(read_other_warp, {2, kThreads}, Wait::rightly), std::vector(kThreads, 1));
  EXPECT_NE(run(read_other_warp, {2, kThreads}, Wait::not_at_all), std::vector(kThreads, 1));
}

__global__ void copy_and_read(int* values, Wait wait) {
  __shared__ uint4 copy;
  copy = {};
  copy_async(&copy, values);
  commit_copies();
  wait == Wait::rightly ? wait_for_copies<0>() : wait_for_copies<1>();
  values[0] = copy.x;
}

TEST(EmulatorTest, AMissingWaitForACopyGivesAWrongResultFromSm80On) {
  EXPECT_EQ(run(copy_and_read, {1, 1}, Wait::rightly)[0], 0);
  EXPECT_EQ(run(copy_and_read, {1, 1}, Wait::not_at_all)[0] != 0, kHasSm80);
}

// The counters lie at the start of the array, and its last value becomes the number of blocks that take part.
__global__ void call_roll(int* values) {
  __shared__ GridBarrier barrier;
  barrier.call_roll(reinterpret_cast<BarrierCounters*>(values));
  values[kThreads - 1] = barrier.size();
}

TEST(EmulatorTest, RunsABlockForEachSmAtOnce) {
  const int sm_count = Context(0).sm_count();
  for (const int blocks : {sm_count, 3 * sm_count}) EXPECT_EQ(run(call_roll, {blocks, 1}).back(), sm_count);
}

}  // namespace
}  // namespace tidepool::cuda
