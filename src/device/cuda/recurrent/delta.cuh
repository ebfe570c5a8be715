#pragma once

#include "device/cuda/rows/activations.cuh"
#include "device/cuda/runtime/context.cuh"
#include "device/dense_ops.h"

// What the three forms of Gated DeltaNet share. A sequence's state is [value head][value][key], followed by the
// convolution's last inputs as [position % kConvWidth][channel].
namespace tidepool::cuda {

inline constexpr int kDeltaHead = DeltaShape::kHeadSize;
inline constexpr int kDeltaHistory = DeltaShape::kConvWidth - 1;

__device__ inline float* head_state(const DeltaArgs& args, const Span& span, int head) {
  return args.state + span.sequence * args.shape.state_floats() + head * kDeltaHead * kDeltaHead;
}

__device__ inline float* past_inputs(const DeltaArgs& args, const Span& span, int position) {
  return head_state(args, span, args.shape.value_heads) + (position & kDeltaHistory) * args.shape.channels();
}

__device__ inline const float* row_inputs(const DeltaArgs& args, int row) {
  return args.in + static_cast<size_t>(row) * args.shape.row_size();
}

__device__ inline float* head_outputs(const DeltaArgs& args, int row, int head) {
  return args.out + static_cast<size_t>(row) * args.shape.outputs() + head * kDeltaHead;
}

__device__ inline float4 conv_taps(const DeltaArgs& args, int channel) {
  return reinterpret_cast<const float4*>(args.conv)[channel];
}

// `inputs` are oldest first.
__device__ inline float convolve(const float4& taps, const float* inputs) {
  return silu(taps.x * inputs[0] + taps.y * inputs[1] + taps.z * inputs[2] + taps.w * inputs[3]);
}

__device__ inline float key_scale(float squares) { return rsqrtf(squares + 1e-6F); }
__device__ inline float query_scale(float squares) { return rsqrtf((squares + 1e-6F) * kDeltaHead); }
__device__ inline float output_scale(float squares, float epsilon) { return rsqrtf(squares / kDeltaHead + epsilon); }

// A head's two gates.
class DeltaGates {
 public:
  __device__ DeltaGates(const DeltaArgs& args, int head)
      : alpha_column_(args.shape.channels() + args.shape.outputs() + head),
        beta_column_(alpha_column_ + args.shape.value_heads),
        decay_(args.decay[head]),
        dt_bias_(args.dt_bias[head]) {}

  __device__ float log_keep(const float* row) const { return decay_ * softplus(row[alpha_column_] + dt_bias_); }
  __device__ float rate(const float* row) const { return sigmoid(row[beta_column_]); }

 private:
  int alpha_column_;
  int beta_column_;
  float decay_;
  float dt_bias_;
};

// For all draft spans.
void delta_drafts(const Context& context, const DeltaArgs& args);

// The chunked form, for one prompt span. It leaves the convolution's past inputs as they were.
size_t delta_prefill_workspace_bytes(const DeltaShape& shape, int rows);
void delta_prefill(const Context& context, const DeltaArgs& args, const Span& span);

}  // namespace tidepool::cuda
