#pragma once

#include "device/cuda/matmul/matvec_work.cuh"

// A block's share of a product with a few rows, on any card. Weights go straight to registers, one step ahead, and the
// inputs through shared memory.
namespace tidepool::cuda {

inline constexpr int kDirectThreads = kBandTiles * kWarpSize;

// The stages that arrive together, in one half of 64 KB at most.
constexpr int input_batch(int pass_rows) { return kMaxPassRows / pass_rows > 1 ? 2 : 1; }

constexpr size_t direct_shared_bytes(int pass_rows) {
  return 2 * input_batch(pass_rows) * kStageEntries * pass_rows * sizeof(uint4);
}

// The inputs of a block's units, one after another. A batch arrives while the one before it is in use.
template <int kMmas>
class InputStream {
 public:
  using Order = ByEntry<kMmas * kMmaRows>;

  __device__ InputStream(const BandProduct& product, int first_unit, int end_unit)
      : product_(product),
        stage_(first_unit % product.work.stages),
        band_(first_unit / product.work.stages % product.bands),
        pass_(first_unit / product.work.stages / product.bands),
        unfetched_(end_unit - first_unit) {}

  __device__ void start() { fetch(0); }

  // By the whole block.
  __device__ const uint4* next() {
    if (taken_ % kInputBatch == 0) {
      wait_for_copies<0>();
      __syncthreads();
      fetch(taken_ + kInputBatch);
    }
    return place(taken_++);
  }

 private:
  static constexpr int kStageSize = stage_size(kMmas);
  static constexpr int kInputBatch = input_batch(kMmas * kMmaRows);

  __device__ static uint4* place(unsigned index) {
    extern __shared__ __align__(128) uint4 halves[];
    return halves + index % (2 * kInputBatch) * kStageSize;
  }

  __device__ void fetch(unsigned first) {
#pragma unroll
    for (int i = 0; i < kInputBatch && unfetched_ > 0; ++i, --unfetched_) {
      const uint4* from = product_.work.inputs + (pass_ * product_.work.stages + stage_) * kStageSize + threadIdx.x;
#pragma unroll
      for (int at = 0; at < kStageSize; at += kDirectThreads) {
        if (at + kDirectThreads <= kStageSize || at + threadIdx.x < kStageSize)
          copy_async(place(first + i) + threadIdx.x + at, from + at);
      }
      if (++stage_ < product_.work.stages) continue;
      stage_ = 0;
      if (++band_ == product_.bands) band_ = 0, ++pass_;
    }
    commit_copies();
  }

  const BandProduct& product_;
  int stage_, band_, pass_;  // of the next unit to fetch
  int unfetched_;
  unsigned taken_ = 0;
};

template <int kMmas>
__device__ __forceinline__ void multiply_directly(const BandProduct& product) {
  InputStream<kMmas> stream(product, product.first_unit(blockIdx.x), product.first_unit(blockIdx.x + 1));
  wait_for_earlier_kernels();
  stream.start();
  for_each_piece(
      product, [&](const Piece& piece) __attribute__((always_inline)) {
        float sums[kMmas][4] = {};
        with_step(piece.type, [&](auto step) {
          multiply_tile(step, product.gain, piece.weights(piece.own_tile()), piece.steps, stream, sums);
        });
        store_sums(product, piece, sums);
      });
}

}  // namespace tidepool::cuda
