#pragma once

#include "device/cuda/matmul/gemm_work.cuh"
#include "device/cuda/runtime/warpgroup.cuh"

// A block's tiles of a product with many rows, on Hopper. Two warpgroups take 64 rows of inputs each, and one more warp
// has the copy engine fill a ring. L2 could not feed all SMs apart, so the blocks of a cluster take tiles with the same
// weights, and each copies a share of those to all.
namespace tidepool::cuda {

inline constexpr int kStages = 4;
inline constexpr int kStagePanels = 2;

struct alignas(1024) Stage {
  uint4 inputs[kStagePanels][InputPanels::kPanelSize];
  uint4 weights[kStagePanels][WeightPanels::kPanelSize];
};

struct StageMemory {
  Stage stages[kStages];
  OutputTerms terms[2][kGemmThreads];  // of even and odd tiles
  uint64_t gates[2][kStages];
};

#ifdef TIDEPOOL_WARPGROUPS
// One warp's place in the ring.
class StageRing {
 public:
  __device__ static StageMemory& memory() {
    extern __shared__ StageMemory stage_memory[];
    return stage_memory[0];
  }

  // By the whole cluster.
  __device__ static void open(int cluster) {
    if (threadIdx.x < 2 * kStages)
      reinterpret_cast<Gate*>(memory().gates)[threadIdx.x].start(threadIdx.x < kStages ? 1 : 2 * cluster);
    sync_cluster();
  }

  __device__ Stage& stage() const { return memory().stages[count_ % kStages]; }
  __device__ Gate& filled() const { return reinterpret_cast<Gate*>(memory().gates[0])[count_ % kStages]; }
  __device__ void wait_until_full() const { filled().wait(count_ / kStages % 2); }
  __device__ void wait_until_empty() const { emptied(count_).wait(count_ / kStages % 2 ^ 1); }
  __device__ void advance() { ++count_; }

  // By a warpgroup.
  __device__ void release_previous(int cluster) const {
    if (const int rank = threadIdx.x % kWarpgroupThreads; rank < cluster) emptied(count_ - 1).arrive_in_block(rank);
  }

 private:
  __device__ static Gate& emptied(unsigned count) {
    return reinterpret_cast<Gate*>(memory().gates[1])[count % kStages];
  }

  unsigned count_ = 0;
};

// By one thread.
__device__ inline void feed_stages(const Gemm& gemm) {
  const int share = sizeof(Stage::weights) / gemm.cluster;
  const int offset = blockIdx.x % gemm.cluster * share;
  StageRing ring;
  for (int number = blockIdx.x; number < gemm.tiles(); number += gridDim.x) {
    const Gemm::Tile tile = gemm.tile(number);
    const auto* inputs = reinterpret_cast<const std::byte*>(gemm.inputs.values.block(tile.input_block));
    const auto* weights = reinterpret_cast<const std::byte*>(gemm.slab.weights.block(tile.weight_block));
    for (int left = gemm.slab.weights.depth; left > 0; left -= kStagePanels, ring.advance()) {
      ring.wait_until_empty();
      ring.filled().arrive_and_expect(sizeof(Stage));
      ring.filled().copy(ring.stage().inputs, inputs, sizeof(Stage::inputs), /*read_once=*/false);
      ring.filled().copy_to_cluster(reinterpret_cast<std::byte*>(ring.stage().weights) + offset, weights + offset,
                                    share, gemm.cluster);
      inputs += sizeof(Stage::inputs), weights += sizeof(Stage::weights);
    }
  }
}

template <typename Sum>
__device__ __forceinline__ void multiply_stages(const Gemm& gemm, int warp) {
  constexpr int kGroupRows = 64;
  const int first_input = warp / 4 * kGroupRows;
  StageRing ring;
  for (int number = blockIdx.x, parity = 0; number < gemm.tiles(); number += gridDim.x, parity ^= 1) {
    const Gemm::Tile tile = gemm.tile(number);
    const OutputTerms own_terms = gemm.slab.terms[tile.weight_block * WeightPanels::kRows + threadIdx.x];
    Sum sums[WeightPanels::kRows / 8][4];
#pragma unroll 1
    for (int first = 0; first < gemm.slab.weights.depth; first += kStagePanels, ring.advance()) {
      ring.wait_until_full();
      begin_products();
#pragma unroll
      for (int i = 0; i < 2 * kStagePanels; ++i) {
        start_product(sums, describe_panel(ring.stage().inputs[i / 2] + first_input * kPanelEntries) + i % 2 * 2,
                      describe_panel(ring.stage().weights[i / 2]) + i % 2 * 2, first + i > 0);
      }
      commit_products();
      wait_for_products<1>();
      if (first > 0) ring.release_previous(gemm.cluster);
    }
    OutputTerms* terms = StageRing::memory().terms[parity];
    terms[threadIdx.x] = own_terms;
    sync_first_threads<kGemmThreads>();
    wait_for_products<0>();
    hold_back(sums);
    ring.release_previous(gemm.cluster);
    store_outputs(gemm, sums, tile.input_block * InputPanels::kRows + warp * kTileRows,
                  tile.weight_block * WeightPanels::kRows, terms);
  }
}

template <typename Sum>
__device__ __forceinline__ void multiply_by_warpgroups(const Gemm& gemm) {
  StageRing::open(gemm.cluster);
  wait_for_earlier_kernels();
  const int warp = shuffle(warp_index(), 0);  // tells the compiler that all lanes agree
  if (warp < kGemmThreads / kWarpSize)
    multiply_stages<Sum>(gemm, warp);
  else if (lane_index() == 0)
    feed_stages(gemm);
  sync_cluster();  // the others may still signal this block's gates
}
#endif

}  // namespace tidepool::cuda
