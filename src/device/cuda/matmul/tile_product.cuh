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

#ifdef TIDEPOOL_WARPGROUPS
// The runs of a step whose products are started together.
constexpr int runs_at_once(TensorType type, int mmas) { return layout_of(type).bits >= 16 || mmas > 4 ? 1 : 2; }

// By a warpgroup, for those from `first` on. It leaves them running.
template <int kMmas, TensorType kType>
__device__ void start_runs(const Step<kType>& step, int first, const Gain& gain, uint64_t inputs,
                           float (&sums)[kMmas][4]) {
  constexpr int kRows = kMmas * kMmaRows;
  constexpr int kAtOnce = runs_at_once(kType, kMmas);
  uint4 upper[kAtOnce], lower[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i)
    upper[i] = step.shrunk_halves(first + i, 0, gain), lower[i] = step.shrunk_halves(first + i, 1, gain);
  begin_products();
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    start_product(sums, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, inputs + 4 * (first + i) * kRows);
    start_product(sums, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, inputs + (4 * (first + i) + 2) * kRows);
  }
  commit_products();
  wait_for_products<1>();
}
#endif

// Adds the product of one step. `inputs` is [entry][kMmas * kMmaRows].
template <int kMmas, TensorType kType>
__device__ void multiply_step(const Step<kType>& step, const Gain& gain, const uint4* inputs, float (&sums)[kMmas][4]) {
  constexpr int kRows = kMmas * kMmaRows;
#ifdef TIDEPOOL_WARPGROUPS
  const uint64_t operand = describe_operand(inputs, kRows);
#pragma unroll
  for (int run = 0; run < step.kRuns; run += runs_at_once(kType, kMmas)) start_runs(step, run, gain, operand, sums);
  wait_for_products<0>();
  hold_back(sums);
#else
  inputs += lane_index() / 8 * kRows + lane_index() % 8;
#pragma unroll
  for (int run = 0; run < step.kRuns; ++run) {
    const uint4 upper = step.shrunk_halves(run, 0, gain);
    const uint4 lower = step.shrunk_halves(run, 1, gain);
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      uint32_t x[4];
      load_matrices(x, inputs + 4 * run * kRows + i * kMmaRows);
      mma(sums[i], {upper.x, lower.x, upper.y, lower.y}, x[0], x[1]);
      mma(sums[i], {upper.z, lower.z, upper.w, lower.w}, x[2], x[3]);
    }
  }
#endif
}

// By each warp of a block, for its own tile. stream.next() gives the inputs of each stage in turn.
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
    multiply_step(step, gain, inputs, sums);
  }
}

}  // namespace tidepool::cuda
