#pragma once

#include "device/cuda/recurrent/delta.cuh"
#include "device/cuda/runtime/intrinsics.cuh"

// Gated DeltaNet a row at a time, for reply spans.
namespace tidepool::cuda {

inline constexpr int kKeyLanes = 8;    // lanes among which a value's keys are divided
inline constexpr int kLaneValues = 2;  // values that a lane works on
inline constexpr int kLaneKeys = kDeltaHead / kKeyLanes;
inline constexpr int kDeltaThreads = kDeltaHead / kLaneValues * kKeyLanes;

// A lane's share of 128 numbers along the keys.
struct KeyShare {
  float at[kLaneKeys];

  __device__ void load(const float* from) {
#pragma unroll
    for (int i = 0; i < kLaneKeys; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(from + offset(i));
      at[i] = four.x, at[i + 1] = four.y, at[i + 2] = four.z, at[i + 3] = four.w;
    }
  }
  __device__ void store(float* to) const {
#pragma unroll
    for (int i = 0; i < kLaneKeys; i += 4)
      *reinterpret_cast<float4*>(to + offset(i)) = {at[i], at[i + 1], at[i + 2], at[i + 3]};
  }
  __device__ void update(float keep, const float* key, float change) {
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) at[i] = keep * at[i] + key[offset(i / 4 * 4) + i % 4] * change;
  }
  __device__ static int offset(int i) { return i * kKeyLanes + threadIdx.x % kKeyLanes * 4; }
};

__device__ inline float2 dots(const KeyShare (&state)[kLaneValues], const float* vector) {
  float2 sums{};
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
    const float factor = vector[KeyShare::offset(i / 4 * 4) + i % 4];
    sums.x += state[0].at[i] * factor, sums.y += state[1].at[i] * factor;
  }
  return {warp_sum<kKeyLanes>(sums.x), warp_sum<kKeyLanes>(sums.y)};
}

__device__ inline float convolve_row(const DeltaArgs& args, const Span& span, int index, int channel,
                                     const float4& taps) {
  const int position = span.start + index - span.first_row;
  float inputs[DeltaShape::kConvWidth];
#pragma unroll
  for (int back = 0; back <= kDeltaHistory; ++back) {
    const float* from =
        index - back >= span.first_row ? row_inputs(args, index - back) : past_inputs(args, span, position - back);
    inputs[kDeltaHistory - back] = from[channel];
  }
  // A lone row's slot is the one that no other head is reading.
  if (span.rows == 1) past_inputs(args, span, position)[channel] = inputs[kDeltaHistory];
  return convolve(taps, inputs);
}

// A block takes one value head of one span, with the state in registers. All its threads call await_input() once,
// and the first kDeltaThreads do the work.
template <bool kOneRow, typename Await>
__device__ __forceinline__ void recur_head(const DeltaArgs& args, const Span span, int head, const Await& await_input) {
  constexpr int kDeltaWarps = kDeltaThreads / kWarpSize;
  constexpr int kHeadWarps = kDeltaHead / kWarpSize;
  __shared__ alignas(16) float mixed[3][kDeltaHead];  // q and k before their norms, and v
  __shared__ float mixed_squares[3][kHeadWarps];
  __shared__ float read_squares[kDeltaWarps];

  const DeltaShape& shape = args.shape;
  const int thread = threadIdx.x % kDeltaThreads;
  const int first_value = thread / kKeyLanes * kLaneValues;
  const int own_value = first_value + thread % kLaneValues;
  const int role = thread / kDeltaHead;  // the row of `mixed` that this thread fills, if any
  const int channel =
      (role < 2 ? role * shape.key_heads + shape.key_head(head) : 2 * shape.key_heads + head) * kDeltaHead +
      thread % kDeltaHead;
  const float4 taps = conv_taps(args, channel);
  const float gain = args.norm[own_value];
  const DeltaGates gates(args, head);
  float* stored = head_state(args, span, head) + first_value * kDeltaHead;
  if (lane_index() == 0) prefetch_run(stored, kDeltaHead * kDeltaHead / kDeltaWarps * sizeof(float));
  if (lane_index() < kDeltaHistory && role < 3)
    prefetch_run(past_inputs(args, span, span.start - 1 - lane_index()) + channel - lane_index(),
                 kWarpSize * sizeof(float));
  await_input();
  if (shuffle(warp_index(), 0) >= kDeltaWarps) return;  // tells the compiler that all lanes agree

#pragma unroll 1
  for (int index = span.first_row; index < span.first_row + (kOneRow ? 1 : span.rows); ++index) {
    KeyShare state[kLaneValues];
    for (int j = 0; j < kLaneValues; ++j) state[j].load(stored + j * kDeltaHead);
    const float* in = row_inputs(args, index);
    const float z = in[shape.channels() + head * kDeltaHead + own_value];
    const float keep = __expf(gates.log_keep(in));
    const float rate = gates.rate(in);
    if (role < 3) {
      const float value = convolve_row(args, span, index, channel, taps);
      mixed[role][threadIdx.x % kDeltaHead] = value;
      const float sum = warp_sum(value * value);
      if (lane_index() == 0) mixed_squares[role][warp_index() % kHeadWarps] = sum;
    }
    sync_first_threads<kDeltaThreads>();

    const auto squares = [&](int of) { return warp_sum<kHeadWarps>(mixed_squares[of][lane_index() % kHeadWarps]); };
    const float unit = key_scale(squares(1));
    const float2 recalled = dots(state, mixed[1]);
    const float changes[] = {unit * rate * (mixed[2][first_value] - keep * unit * recalled.x),
                             unit * rate * (mixed[2][first_value + 1] - keep * unit * recalled.y)};
    for (int j = 0; j < kLaneValues; ++j) state[j].update(keep, mixed[1], changes[j]);
    for (int j = 0; j < kLaneValues; ++j) state[j].store(stored + j * kDeltaHead);
    const float2 reads = dots(state, mixed[0]);
    const float read = query_scale(squares(0)) * (threadIdx.x % kLaneValues == 0 ? reads.x : reads.y);
    const bool writes = threadIdx.x % kKeyLanes < kLaneValues;
    const float sum = warp_sum(writes ? read * read : 0);
    if (lane_index() == 0) read_squares[warp_index()] = sum;
    sync_first_threads<kDeltaThreads>();

    const float scale = output_scale(warp_sum<kDeltaWarps>(read_squares[lane_index() % kDeltaWarps]), args.epsilon);
    if (writes) head_outputs(args, index, head)[own_value] = read * scale * gain * silu(z);
  }
}

}  // namespace tidepool::cuda
