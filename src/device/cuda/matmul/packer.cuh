#pragma once

#include "device/cuda/matmul/weight_layout.cuh"
#include "device/cuda/runtime/context.cuh"

namespace tidepool::cuda {

size_t packed_bytes(const TensorView& tensor);

// Brings tensors to the GPU and lays them out there as weight_layout.cuh describes.
class Packer {
 public:
  explicit Packer(const Context& context);

  // `out` is on the device or pinned.
  void pack(const TensorView& tensor, std::byte* out) const;
  // Waits, since kernels that start early read weights at once. Returns the largest factor of any group, and
  // throws if f16 cannot hold a weight.
  float finish() const;

 private:
  const Context& context_;
  Buffer largest_;
};

// For kernels in which each warp takes one step of a tile.
inline constexpr int kStepsPerBlock = 4;

inline Grid step_grid(int tiles, TensorType type, int inputs) {
  return {dim3(tiles, ceil_div(layout_of(type).steps(inputs), kStepsPerBlock)), kStepsPerBlock * kWarpSize};
}

// Returns false for warps past the last step.
__device__ inline bool find_step(const WeightLayout& layout, int inputs, int& index) {
  index = blockIdx.y * kStepsPerBlock + warp_index();
  return index < layout.steps(inputs);
}

}  // namespace tidepool::cuda
