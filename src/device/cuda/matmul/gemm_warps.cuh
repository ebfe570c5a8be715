#pragma once

#include "device/cuda/matmul/gemm_work.cuh"

// A tile of a product with many rows, on any card. Eight warps take 64 rows of inputs and 64 of weights each, and a
// ring in shared memory holds a few panels of both.
namespace tidepool::cuda {

inline constexpr int kWarpRows = 64;
inline constexpr int kSlotSize = InputPanels::kPanelSize + WeightPanels::kPanelSize;

// Without asynchronous copies a third slot would gain nothing, and sm_75 has no room for it.
constexpr int panel_slots(bool has_sm80) { return has_sm80 ? 4 : 2; }

class PanelRing {
 public:
  __device__ PanelRing(const Gemm& gemm, Gemm::Tile tile)
      : inputs_(gemm.inputs.values.block(tile.input_block) + threadIdx.x),
        weights_(gemm.slab.weights.block(tile.weight_block) + threadIdx.x),
        depth_(gemm.slab.weights.depth) {}

  __device__ static uint4* slot(unsigned panel) {
    extern __shared__ __align__(128) uint4 panels[];
    return panels + panel % panel_slots(kHasSm80) * kSlotSize;
  }

  // The two halves of a copy. On sm_75 the bytes wait in registers between them.
  __device__ void start_copy(int panel) {
#pragma unroll
    for (int i = 0; i < kCopies && panel < depth_; ++i) {
      const int at = i * kGemmThreads - InputPanels::kPanelSize;
      const uint4* from = at < 0 ? inputs_ + panel * InputPanels::kPanelSize + i * kGemmThreads
                                 : weights_ + panel * WeightPanels::kPanelSize + at;
      if (kHasSm80)
        cp_async(slot(panel) + i * kGemmThreads + threadIdx.x, from);
      else
        held_[i] = *from;
    }
    commit_copies();
  }
  __device__ void finish_copy(int panel) const {
#pragma unroll
    for (int i = 0; i < kCopies && !kHasSm80; ++i) slot(panel)[i * kGemmThreads + threadIdx.x] = held_[i];
  }

  // By the whole block, for the oldest of the panels on their way.
  __device__ static void wait() {
    wait_for_copies<panel_slots(true) - 2>();
    __syncthreads();
  }

 private:
  static constexpr int kCopies = kSlotSize / kGemmThreads;

  const uint4* inputs_;
  const uint4* weights_;
  int depth_;
  uint4 held_[kCopies];
};

// A warp's operands for half a panel.
struct Fragments {
  static constexpr int kTiles = kWarpRows / kTileRows;

  __device__ static int first_input() { return warp_index() % 2 * kWarpRows; }
  __device__ static int first_weight() { return warp_index() / 2 * kWarpRows; }

  __device__ void load(const uint4* slot, int half) {
    const int lane = lane_index();
    const uint4* own_inputs = slot + place_in_panel(first_input() + lane % 16, 2 * half + lane / 16);
    const uint4* own_weights = slot + InputPanels::kPanelSize +
                               place_in_panel(first_weight() + lane / 16 * 8 + lane % 8, 2 * half + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      load_matrices(inputs[i], own_inputs + i * kTileRows * kPanelEntries);
      load_matrices(weights[i], own_weights + i * kTileRows * kPanelEntries);
    }
  }

  template <typename Sum>
  __device__ void multiply(Sum (&sums)[kTiles][2 * kTiles][4]) const {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kTiles; ++j)
        mma(sums[i][j], inputs[i], weights[j / 2][j % 2 * 2], weights[j / 2][j % 2 * 2 + 1]);
    }
  }

  uint32_t inputs[kTiles][4];
  uint32_t weights[kTiles][4];
};

// The barrier stands between a panel's two halves, so that the tensor cores have work on both sides of it.
template <typename Sum>
__device__ __forceinline__ void multiply_by_warps(const Gemm& gemm) {
  __shared__ OutputTerms terms[kGemmThreads];
  const Gemm::Tile tile = gemm.tile(blockIdx.x);
  const int ahead = panel_slots(kHasSm80) - 1;
  PanelRing ring(gemm, tile);
  wait_for_earlier_kernels();
  for (int panel = 0; panel < ahead; ++panel) ring.start_copy(panel), ring.finish_copy(panel);
  terms[threadIdx.x] = gemm.slab.terms[tile.weight_block * WeightPanels::kRows + threadIdx.x];
  ring.wait();

  Sum sums[Fragments::kTiles][2 * Fragments::kTiles][4] = {};
  Fragments first, second;
  first.load(ring.slot(0), 0);
#pragma unroll 1
  for (int panel = 0; panel < gemm.slab.weights.depth; ++panel) {
    second.load(ring.slot(panel), 1);
    ring.start_copy(panel + ahead);
    first.multiply(sums);
    ring.finish_copy(panel + ahead);
    ring.wait();
    first.load(ring.slot(panel + 1), 0);
    second.multiply(sums);
  }
#pragma unroll
  for (int i = 0; i < Fragments::kTiles; ++i) {
    store_outputs(gemm, sums[i], tile.input_block * InputPanels::kRows + Fragments::first_input() + i * kTileRows,
                  tile.weight_block * WeightPanels::kRows + Fragments::first_weight(),
                  terms + Fragments::first_weight());
  }
}

}  // namespace tidepool::cuda
