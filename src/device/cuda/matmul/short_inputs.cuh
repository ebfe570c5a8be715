#pragma once

#include "device/cuda/matmul/weight_step.cuh"

// Rows of inputs as 16-bit integers, and their products with a step of weights. The weights' codes need no conversion,
// since scales apply to the sums.
namespace tidepool::cuda {

// 128 inputs, times the norm's weights. Each is its group's scale * (256 * high + low), with both bytes signed.
struct InputSlice {
  struct alignas(16) Group {
    float scale;
    float total;  // of the inputs
    int sums[2];  // of the first and the last 16 integers
  };
  // [pair of runs][group][low, high][run]: two words, in the order of Step::bytes().
  alignas(16) uint2 bytes[2][kQuadLanes][2][2];
  Group groups[kQuadLanes];
};

// The four lanes of a quad bring the four runs of a group. A row's slices lie kRows apart.
template <int kRows = 1>
__device__ void round_run(const float (&values)[kRunColumns], int run, int runs, InputSlice* slices) {
  constexpr float kLargest = 127 * 256 + 127;
  float largest = 0;
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  const float scale = fmaxf(warp_max<kQuadLanes>(largest) * (1 / kLargest), 1e-30F);
  const float inverse = __fdividef(1, scale);
  // With 128 added, the high byte is rounded to the nearest and the low one is the rest plus 128.
  const auto biased = [&](int i) { return __float_as_uint(fmaf(values[i], inverse, kRounder + 128)); };
  uint32_t words[4];
  for (int i = 0; i < 4; ++i) words[i] = __byte_perm(biased(i), biased(i + 4), 0x5410);
  int sum = add_dot(add_dot(-128 * kRunColumns, words[0], words[1], 0x01010101), words[2], words[3], 0x01010101);
  sum += shuffle_xor(sum, 1);
  const int other = shuffle_xor(sum, 2);
  if (run >= runs) return;
  InputSlice& slice = slices[run / (kQuadLanes * kGroupRuns) * kRows];
  const int group = run / kGroupRuns % kQuadLanes;
  auto& planes = slice.bytes[run % kGroupRuns / 2][group];
  planes[0][run % 2] = {__byte_perm(words[0], words[1], 0x6420) ^ 0x80808080,
                        __byte_perm(words[2], words[3], 0x6420) ^ 0x80808080};
  planes[1][run % 2] = {__byte_perm(words[0], words[1], 0x7531), __byte_perm(words[2], words[3], 0x7531)};
  if (run % kGroupRuns == 0) slice.groups[group] = {scale, scale * static_cast<float>(sum + other), {sum, other}};
}

template <int kRows, TensorType kType>
__device__ void add_floats(const Step<kType>& step, const InputSlice* inputs, float (&sums)[kRows][2]) {
#pragma unroll
  for (int i = 0; i < kGroupRuns * kRows; ++i) {
    const int run = i / kRows, row = i % kRows;
    const auto& planes = inputs[row].bytes[run / 2][quad_lane()];
    const uint2 low = planes[0][run % 2], high = planes[1][run % 2];
    const auto at = [&](int column) {
      const int place = place_in_run(column);
      const auto byte = [&](uint2 words) {
        return static_cast<int8_t>((place < 4 ? words.x : words.y) >> place % 4 * 8);
      };
      return static_cast<float>(256 * byte(high) + byte(low));
    };
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float dot = 0;
#pragma unroll
      for (int pair = 0; pair < kRunColumns / 2; ++pair) {
        const float2 weights = step.floats(run, side, pair);
        dot = dot + weights.x * at(2 * pair) + weights.y * at(2 * pair + 1);
      }
      sums[row][side] += inputs[row].groups[quad_lane()].scale * dot;
    }
  }
}

// A tensor product adds across the four lanes of a quad, while each needs the sums of its own group. So group t gets
// columns 2t and 2t + 1 of the right operand to itself, and their sums fall to lane t. A lone row is quicker without.
template <bool kOnTensorCores>
__device__ void add_two_runs(const uint32_t (*codes)[4], const uint2 (&planes)[2][2], int (&dots)[4]) {
  if constexpr (kOnTensorCores) {
    const bool brings_inputs = quad_index() / 2 == quad_lane();
    const uint4 x = brings_inputs ? *reinterpret_cast<const uint4*>(planes[quad_index() % 2]) : uint4{};
    mma(dots, codes[0], x.x, x.y);
    mma(dots, codes[1], x.z, x.w);
  } else {
#pragma unroll
    for (int plane = 0; plane < 2; ++plane) {
      const int4 x = *reinterpret_cast<const int4*>(planes[plane]);
      const int words[] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        int& dot = dots[i % 2 * 2 + plane];
        dot = __dp4a(static_cast<int>(codes[i / 4][i % 4]), words[i / 2], dot);
      }
    }
  }
}

template <int kRows, TensorType kType>
__device__ void add_codes(const Step<kType>& step, int slice, const InputSlice* inputs, float (&sums)[kRows][2]) {
  constexpr WeightLayout kLayout = layout_of(kType);
  constexpr int kScaledRuns = kLayout.runs_per_scale();
  // Codes that fill a byte become signed, which takes their zero off.
  constexpr uint32_t kFlip = kLayout.zero == 128 ? 0x80808080 : 0;
  constexpr int kZero = kLayout.zero % 128;
#pragma unroll
  for (int first = 0; first < kGroupRuns; first += kScaledRuns) {
    const int first_run = slice * kGroupRuns + first;
    uint32_t codes[kScaledRuns][4];
#pragma unroll
    for (int i = 0; i < 4 * kScaledRuns; ++i)
      codes[i / 4][i % 4] = step.bytes(first_run + i / 4, i % 2, i / 2 % 2) ^ kFlip;
    const float2 factors = __half22float2(step.factors(first_run)), offsets = __half22float2(step.offsets(first_run));
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      int dots[4] = {};  // [side][low, high]
#pragma unroll
      for (int run = 0; run < kScaledRuns; run += 2)
        add_two_runs</*kOnTensorCores=*/(kRows > 1)>(codes + run, inputs[row].bytes[(first + run) / 2][quad_lane()],
                                                     dots);
      const InputSlice::Group& group = inputs[row].groups[quad_lane()];
      const int sum = kScaledRuns == 2 ? group.sums[first / 2] : group.sums[0] + group.sums[1];
      const float total = kScaledRuns == 2 ? group.scale * static_cast<float>(sum) : group.total;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float dot = group.scale * static_cast<float>(256 * dots[2 * side + 1] + dots[2 * side] - kZero * sum);
        sums[row][side] += (side == 0 ? factors.x : factors.y) * dot;
        if constexpr (kLayout.has_offset()) sums[row][side] += (side == 0 ? offsets.x : offsets.y) * total;
      }
    }
  }
}

// Adds this lane's terms to the sums of its two rows of weights. `inputs` is [the step's slices][kRows].
template <int kRows, TensorType kType>
__device__ void add_step(const Step<kType>& step, const InputSlice* inputs, float (&sums)[kRows][2]) {
  if constexpr (layout_of(kType).scaling == Scaling::none) {
    add_floats(step, inputs, sums);
  } else {
#pragma unroll
    for (int slice = 0; slice < layout_of(kType).slices(); ++slice)
      add_codes(step, slice, inputs + slice * kRows, sums);
  }
}

}  // namespace tidepool::cuda
