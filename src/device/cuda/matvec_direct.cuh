#pragma once

#include "device/cuda/matvec_work.cuh"

// A block's share of a product with a few rows, on any card. Weights go straight to registers, one step ahead, and the
// inputs through shared memory.
namespace tidepool::cuda {

inline constexpr int kDirectThreads = kBandTiles * kWarpSize;
inline constexpr int kInputBatch = 2;  // stages that arrive together, in one half of the shared memory

constexpr size_t direct_shared_bytes(int pass_rows) {
  return 2 * kInputBatch * kStageEntries * pass_rows * sizeof(uint4);
}

// The inputs of a block's units, one after another. A batch arrives while the one before it is in use.
template <int kMmas>
class InputStream {
 public:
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

  static constexpr int kStageSize = kStageEntries * kMmas * kMmaRows;

 private:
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

// Adds the product of one step. `inputs` is [entry][kMmas * kMmaRows].
template <int kMmas, TensorType kType>
__device__ void multiply_step(const Step<kType>& step, const Gain& gain, const uint4* inputs, float (&sums)[kMmas][4]) {
  constexpr int kRows = kMmas * kMmaRows;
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
}

template <int kMmas, TensorType kType>
__device__ void multiply(Step<kType> next, const Gain& gain, const Piece& piece, InputStream<kMmas>& stream,
                         float (&sums)[kMmas][4]) {
  constexpr int kStepBytes = layout_of(kType).step_bytes();
  constexpr int kStageSteps = FewRows::kStageColumns / layout_of(kType).columns();
  constexpr bool kLoadsAhead = kType != TensorType::f32;  // two steps of those would not fit the registers
  const std::byte* weights = piece.weights(piece.own_tile());
  const uint4* inputs = nullptr;
  if (kLoadsAhead) next.load(weights);
#pragma unroll 1
  for (int index = 0; index < piece.steps; ++index, weights += kStepBytes) {
    inputs = index % kStageSteps == 0 ? stream.next() : inputs + stream.kStageSize / kStageSteps;
    if (!kLoadsAhead) next.load(weights);
    const Step<kType> step = next;
    if (kLoadsAhead && index + 1 < piece.steps) next.load(weights + kStepBytes);
    multiply_step(step, gain, inputs, sums);
  }
}

template <int kMmas>
__device__ void multiply_directly(const BandProduct& product) {
  InputStream<kMmas> stream(product, product.first_unit(blockIdx.x), product.first_unit(blockIdx.x + 1));
  wait_for_earlier_kernels();
  stream.start();
  for_each_piece(product, [&](const Piece& piece) {
    float sums[kMmas][4] = {};
    with_step(piece.type, [&](auto step) { multiply(step, product.gain, piece, stream, sums); });
    store_sums(product, piece, sums);
  });
}

}  // namespace tidepool::cuda
