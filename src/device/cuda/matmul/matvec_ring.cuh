#pragma once

#include <algorithm>

#include "device/cuda/matmul/matvec_work.cuh"
#include "device/cuda/runtime/warpgroup.cuh"

// A block's share of a product with a few rows, on Hopper. Two extra warps have the copy engine fill a ring in shared
// memory, a step of the band to a slot. Weights do not wait for earlier kernels, so the ring is full when the inputs
// come.
namespace tidepool::cuda {

inline constexpr int kRingThreads = (kBandTiles + 2) * kWarpSize;
inline constexpr int kMaxSlots = 8;
inline constexpr int kRingHeadBytes = 128;

// A slot holds a step's inputs, and then its weights for each tile.
constexpr int step_input_bytes(int pass_rows, int stage_steps) {
  return kStageEntries * pass_rows * sizeof(uint4) / stage_steps;
}

// Returns the bytes of shared memory.
inline size_t plan_ring(size_t most_bytes, BandProduct& product) {
  for (int i = 0; i < product.matrix.count; ++i) {
    const int weight_bytes = std::min(product.matrix.parts[i].tiles(), kBandTiles) * product.step_bytes[i];
    const int bytes = step_input_bytes(product.work.pass_rows, product.stage_steps[i]) + weight_bytes;
    product.slot_bytes = std::max(product.slot_bytes, round_up(bytes, kRingHeadBytes));
  }
  product.slots = std::min<int>((most_bytes - kRingHeadBytes) / product.slot_bytes, kMaxSlots);
  return kRingHeadBytes + product.slots * product.slot_bytes;
}

#ifdef TIDEPOOL_WARPGROUPS
// One warp's place in the ring.
class Ring {
 public:
  __device__ explicit Ring(const BandProduct& product) : product_(product) {}

  __device__ Gate& filled() const { return reinterpret_cast<Gate*>(memory())[slot_]; }
  __device__ Gate& emptied() const { return reinterpret_cast<Gate*>(memory())[kMaxSlots + slot_]; }
  __device__ std::byte* data() const { return memory() + kRingHeadBytes + slot_ * product_.slot_bytes; }

  __device__ void wait_until_full() const { filled().wait(lap_); }
  __device__ void wait_until_empty() const { emptied().wait(lap_ ^ 1); }
  __device__ void advance() {
    if (++slot_ == product_.slots) slot_ = 0, lap_ ^= 1;
  }

  // By the whole block.
  __device__ static void open() {
    static_assert(2 * kMaxSlots * sizeof(Gate) <= kRingHeadBytes);
    if (threadIdx.x < 2 * kMaxSlots)
      reinterpret_cast<Gate*>(memory())[threadIdx.x].start(threadIdx.x < kMaxSlots ? 2 : kBandTiles);
    __syncthreads();
  }

 private:
  __device__ static std::byte* memory() {
    extern __shared__ __align__(128) std::byte ring_memory[];
    return ring_memory;
  }

  const BandProduct& product_;
  int slot_ = 0;
  int lap_ = 0;
};

// By one warp.
__device__ inline void feed_ring(const BandProduct& product, bool with_inputs) {
  Ring ring(product);
  for_each_piece(product, [&](const Piece& piece) {
    if (with_inputs) wait_for_earlier_kernels();
    const int input_bytes = step_input_bytes(product.work.pass_rows, piece.stage_steps);
    const int copies = with_inputs ? 1 : piece.tiles;
    const int bytes = with_inputs ? input_bytes : piece.step_bytes;
    const int place = with_inputs ? 0 : input_bytes + lane_index() * bytes;
    const std::byte* from =
        with_inputs ? reinterpret_cast<const std::byte*>(piece.inputs) : piece.weights(lane_index());
#pragma unroll 1
    for (int step = 0; step < piece.steps; ++step, from += bytes, ring.advance()) {
      ring.wait_until_empty();
      if (lane_index() == 0) ring.filled().arrive_and_expect(copies * bytes);
      sync_warp();
      if (lane_index() < copies) ring.filled().copy(ring.data() + place, from, bytes, !with_inputs);
    }
  });
}

template <int kMmas, TensorType kType>
__device__ void multiply(Step<kType> step, const Gain& gain, const Piece& piece, Ring& ring, float (&sums)[kMmas][4]) {
  constexpr WeightLayout kLayout = layout_of(kType);
  constexpr int kRows = kMmas * kMmaRows;
  constexpr int kAtOnce = runs_at_once(kType, kMmas);
  // Each reading is cut down to the words that its runs use, which saves registers.
  constexpr int kReadRuns = kLayout.bits >= 16 ? kAtOnce : kLayout.bits == 8 ? 2 : kGroupRuns;
  const int place =
      step_input_bytes(kRows, kStageColumns / kLayout.columns()) + piece.own_tile() * kLayout.step_bytes();
#pragma unroll 1
  for (int left = piece.steps; left > 0; --left, ring.advance()) {
    const uint64_t operand = describe_operand(ring.data(), kRows);
    ring.wait_until_full();
#pragma unroll
    for (int first = 0; first < step.kRuns; first += kAtOnce) {
      if (first % kReadRuns == 0) step.read(ring.data() + place);
      start_runs<ByEntry<kRows>>(step, first, gain, operand, sums);
    }
    wait_for_products<0>();
    if (lane_index() == 0) ring.emptied().arrive();
  }
}

template <int kMmas>
__device__ __forceinline__ void multiply_through_ring(const BandProduct& product) {
  Ring::open();
  const int warp = shuffle(warp_index(), 0);  // tells the compiler that all lanes agree
  if (warp >= kBandTiles) return feed_ring(product, warp > kBandTiles);
  Ring ring(product);
  for_each_piece(
      product, [&](const Piece& piece) __attribute__((always_inline)) {
        float sums[kMmas][4] = {};
        with_step(piece.type, [&](auto step) { multiply(step, product.gain, piece, ring, sums); });
        store_sums(product, piece, sums);
      });
}
#endif

}  // namespace tidepool::cuda
