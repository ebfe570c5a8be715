#pragma once

#include "device/cuda/matmul/weight_step.cuh"

// A row of inputs as 16-bit integers, and its products with a step of weights. The weights' codes need no conversion,
// since scales apply to the sums.
namespace tidepool::cuda {

// 128 inputs, times the norm's weights. Each group of 32 is scale * shorts.
struct InputSlice {
  struct alignas(16) Group {
    float scale;
    float total;  // of the inputs
    int sums[2];  // of the first and the last 16 shorts
  };
  uint4 runs[kGroupRuns][kQuadLanes];  // word i holds columns i and i + 4
  Group groups[kQuadLanes];
};

// The four lanes of a quad bring the four runs of a group.
__device__ inline void round_run(const float (&values)[kRunColumns], int run, int runs, InputSlice* slices) {
  constexpr float kLargestShort = 32767;
  float largest = 0;
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  const float scale = fmaxf(warp_max<kQuadLanes>(largest) * (1 / kLargestShort), 1e-30F);
  const float inverse = __fdividef(1, scale);
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves an integer in the lowest bits
  uint32_t words[4];
  for (int i = 0; i < 4; ++i) {
    words[i] = __byte_perm(__float_as_uint(values[i] * inverse + kRounder),
                           __float_as_uint(values[i + 4] * inverse + kRounder), 0x5410);
  }
  int sum = add_dot(add_dot(0, words[0], words[1], 0x01010101), words[2], words[3], 0x01010101);
  sum += shuffle_xor(sum, 1);
  const int other = shuffle_xor(sum, 2);
  if (run >= runs) return;
  InputSlice& slice = slices[run / (kQuadLanes * kGroupRuns)];
  const int group = run / kGroupRuns % kQuadLanes;
  slice.runs[run % kGroupRuns][group] = {words[0], words[1], words[2], words[3]};
  if (run % kGroupRuns == 0) slice.groups[group] = {scale, scale * static_cast<float>(sum + other), {sum, other}};
}

template <TensorType kType>
__device__ void add_floats(const Step<kType>& step, const InputSlice& input, float (&sums)[2]) {
  float dots[2] = {};
#pragma unroll
  for (int run = 0; run < kGroupRuns; ++run) {
    const uint4 x = input.runs[run][quad_lane()];
    const uint32_t words[] = {x.x, x.y, x.z, x.w};
    const auto at = [&](int i) { return static_cast<float>(static_cast<int16_t>(words[i % 4] >> (i / 4 * 16))); };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 weights = step.floats(run, i % 2, i / 2);
      dots[i % 2] = dots[i % 2] + weights.x * at(i / 2 * 2) + weights.y * at(i / 2 * 2 + 1);
    }
  }
  for (int side = 0; side < 2; ++side) sums[side] += input.groups[quad_lane()].scale * dots[side];
}

template <TensorType kType>
__device__ void add_codes(const Step<kType>& step, int slice, const InputSlice& input, float (&sums)[2]) {
  constexpr WeightLayout kLayout = layout_of(kType);
  constexpr int kScaledRuns = kLayout.runs_per_scale();
  const InputSlice::Group group = input.groups[quad_lane()];
  const auto add = [&](half2 sides, float first, float second) {
    sums[0] += __low2float(sides) * first;
    sums[1] += __high2float(sides) * second;
  };
#pragma unroll
  for (int first = 0; first < kGroupRuns; first += kScaledRuns) {
    const int zeros = -kLayout.zero * (kScaledRuns == 2 ? group.sums[first / 2] : group.sums[0] + group.sums[1]);
    int even[2] = {zeros, zeros};
    int odd[2] = {};
#pragma unroll
    for (int run = first; run < first + kScaledRuns; ++run) {
      const uint4 x = input.runs[run][quad_lane()];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        even[side] = add_dot(even[side], x.x, x.y, step.bytes(slice * kGroupRuns + run, side, 0));
        odd[side] = add_dot(odd[side], x.z, x.w, step.bytes(slice * kGroupRuns + run, side, 1));
      }
    }
    const auto dot = [&](int side) {
      return group.scale * static_cast<float>(even[side] + (odd[side] >> step.kOddShift));
    };
    add(step.factors(slice * kGroupRuns + first), dot(0), dot(1));
    if constexpr (kLayout.has_offset()) {
      const float total = kScaledRuns == 2 ? group.scale * static_cast<float>(group.sums[first / 2]) : group.total;
      add(step.offsets(slice * kGroupRuns + first), total, total);
    }
  }
}

// Adds this lane's terms to the sums of its two rows. `inputs` are the step's slices.
template <TensorType kType>
__device__ void add_step(const Step<kType>& step, const InputSlice* inputs, float (&sums)[2]) {
  if constexpr (layout_of(kType).scaling == Scaling::none) {
    add_floats(step, inputs[0], sums);
  } else {
#pragma unroll
    for (int slice = 0; slice < layout_of(kType).slices(); ++slice) add_codes(step, slice, inputs[slice], sums);
  }
}

}  // namespace tidepool::cuda
