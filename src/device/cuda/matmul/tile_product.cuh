#pragma once

#include "device/cuda/matmul/weight_step.cuh"
#include "device/cuda/runtime/warpgroup.cuh"

// A tile of weights, unpacked to f16 in registers, times rows of f16 inputs in shared memory.
namespace tidepool::cuda {

inline constexpr int kMmaRows = 8;  // input rows of one mma

// Inputs arrive a stage at a time, as entries of eight halves. Entry i of a slice's 16 holds pair i of each of its four
// groups.
inline constexpr int kStageColumns = 2 * kSliceColumns;
inline constexpr int kStageEntries = kStageColumns / 8;

constexpr int stage_size(int mmas) { return kStageEntries * mmas * kMmaRows; }

// Where a column lies among the halves of a row's entries.
constexpr int entry_place(int column) {
  return column / kSliceColumns * kSliceColumns + column % kGroupColumns / 2 * 8 +
         column % kSliceColumns / kGroupColumns * 2 + column % 2;
}

// Two orders of a stage's entries in shared memory. The first is for inputs that were prepared in it. The second keeps
// 128 bytes of a row together, so that rows can be gathered from anywhere, and swizzles them. It is aligned to 1,024.
template <int kRows>
struct ByEntry {
  __device__ static int place(int entry, int row) { return entry * kRows + row; }
#ifdef TIDEPOOL_WARPGROUPS
  __device__ static uint64_t describe(const void* first) { return describe_operand(first, kRows); }
#endif
};

template <int kRows>
struct ByLine {
  static constexpr int kLineEntries = 8;

  __device__ static int place(int entry, int row) {
    return (entry / kLineEntries * kRows + row) * kLineEntries + (entry ^ row) % kLineEntries;
  }
#ifdef TIDEPOOL_WARPGROUPS
  __device__ static uint64_t describe(const void* first) { return describe_swizzled(first); }
#endif
};

#ifdef TIDEPOOL_WARPGROUPS
// The runs of a step whose products are started together.
constexpr int runs_at_once(TensorType type, int mmas) { return layout_of(type).bits >= 16 || mmas > 4 ? 1 : 2; }

// By a warpgroup, for those from `first` on. It leaves them running.
template <typename Order, int kMmas, TensorType kType>
__device__ void start_runs(const Step<kType>& step, int first, const Gain& gain, uint64_t inputs,
                           float (&sums)[kMmas][4]) {
  constexpr int kAtOnce = runs_at_once(kType, kMmas);
  uint4 upper[kAtOnce], lower[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i)
    upper[i] = step.shrunk_halves(first + i, 0, gain), lower[i] = step.shrunk_halves(first + i, 1, gain);
  begin_products();
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    start_product(sums, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, inputs + Order::place(4 * (first + i), 0));
    start_product(sums, {upper[i].z, lower[i].z, upper[i].w, lower[i].w},
                  inputs + Order::place(4 * (first + i) + 2, 0));
  }
  commit_products();
  wait_for_products<1>();
}
#endif

// Adds the product of one step.
template <typename Order, int kMmas, TensorType kType>
__device__ void multiply_step(const Step<kType>& step, const Gain& gain, const uint4* inputs, float (&sums)[kMmas][4]) {
#ifdef TIDEPOOL_WARPGROUPS
  const uint64_t operand = Order::describe(inputs);
#pragma unroll
  for (int run = 0; run < step.kRuns; run += runs_at_once(kType, kMmas))
    start_runs<Order>(step, run, gain, operand, sums);
  wait_for_products<0>();
  hold_back(sums);
#else
  const uint4* own[] = {inputs + Order::place(lane_index() / 8, lane_index() % 8),
                        inputs + Order::place(4 + lane_index() / 8, lane_index() % 8)};  // for even and odd runs
#pragma unroll
  for (int run = 0; run < step.kRuns; ++run) {
    const uint4 upper = step.shrunk_halves(run, 0, gain);
    const uint4 lower = step.shrunk_halves(run, 1, gain);
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      uint32_t x[4];
      load_matrices(x, own[run % 2] + Order::place(run / 2 * 8, i * kMmaRows));
      mma(sums[i], {upper.x, lower.x, upper.y, lower.y}, x[0], x[1]);
      mma(sums[i], {upper.z, lower.z, upper.w, lower.w}, x[2], x[3]);
    }
  }
#endif
}

// By each warp of a block, for its own tile. stream.next() gives the inputs of each stage in turn, in its Order.
template <int kMmas, TensorType kType, typename Stream>
__device__ void multiply_tile(Step<kType> next, const Gain& gain, const std::byte* weights, int steps, Stream& stream,
                              float (&sums)[kMmas][4]) {
  constexpr int kStepBytes = layout_of(kType).step_bytes();
  constexpr int kStageSteps = kStageColumns / layout_of(kType).columns();
  constexpr bool kLoadsAhead = kType != TensorType::f32;  // two steps of those would not fit the registers
  const uint4* inputs = nullptr;
  if (kLoadsAhead) next.load(weights);
#pragma unroll 1
  for (int index = 0; index < steps; ++index, weights += kStepBytes) {
    inputs = index % kStageSteps == 0 ? stream.next() : inputs + stage_size(kMmas) / kStageSteps;
    if (!kLoadsAhead) next.load(weights);
    const Step<kType> step = next;
    if (kLoadsAhead && index + 1 < steps) next.load(weights + kStepBytes);
    multiply_step<typename Stream::Order>(step, gain, inputs, sums);
  }
}

}  // namespace tidepool::cuda
