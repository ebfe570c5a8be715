#include <algorithm>

#include "device/cuda/experts/work.cuh"
#include "device/cuda/matmul/prepare_rows.cuh"
#include "device/cuda/rows/activations.cuh"

// Normalises rows for the experts' products, and chooses their experts.
namespace tidepool::cuda {
namespace {

constexpr int kRoutingWords = 8192;  // of shared memory, for all of a block's warps

constexpr int key_count(const Routing& routing) { return round_up(routing.experts, kWarpSize); }
constexpr int warp_words(const Routing& routing) { return key_count(routing) + routing.used; }
constexpr int routing_warps(const Routing& routing) { return std::min(kRoutingWords / warp_words(routing), 8); }

__device__ void prepare_row(const ExpertsArgs& args, const ExpertWork& work) {
  const int hidden = work.form.hidden;
  const InputRow row({.in = args.in, .norm = args.norm, .epsilon = args.epsilon}, hidden, gridDim.y - 1);
  if (work.inputs == nullptr) {
    InputSlice* slices = work.input_slices + size_t{blockIdx.x} * work.slices(hidden);
    return row.for_each_run(
        [&](int index, const Run& run) { round_run(run.at, index, work.slices(hidden) * kSliceRuns, slices); });
  }
  if (threadIdx.x == 0 && blockIdx.y == 0) work.input_scales[blockIdx.x] = row.scale();
  auto* words = reinterpret_cast<uint32_t*>(work.inputs + size_t{blockIdx.x} * work.entries(hidden));
  row.for_each_run([&](int index, const Run& run) {
    const uint4 halves = run.halves(row.scale());
    const uint32_t pairs[] = {halves.x, halves.y, halves.z, halves.w};
    for (int i = 0; i < 4; ++i) words[entry_place(index * kRunColumns + 2 * i) / 2] = pairs[i];
  });
}

__device__ uint32_t largest_key(uint32_t key) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0U, key);
#else
  return warp_max(key);
#endif
}

// By one warp. A lane owns a run of experts, and each round takes the best that is left; of equals, the first.
__device__ void rank_experts(const ExpertsArgs& args, const Routing& routing, const float* logits, uint32_t* keys,
                             int* ranked) {
  const int run = ceil_div(routing.experts, kWarpSize);
  const int first = lane_index() * run;
  keys += lane_index();
#pragma unroll 8
  for (int i = 0; i < run; ++i) {
    const int expert = min(first + i, routing.experts - 1);
    const float merit = args.biases != nullptr ? sigmoid(logits[expert]) + args.biases[expert] : logits[expert];
    keys[i * kWarpSize] = first + i < routing.experts ? ordered_key(merit) : 0;
  }
  for (int rank = 0; rank < routing.used; ++rank) {
    uint32_t best_key = 0;
    int best = 0;
#pragma unroll 8
    for (int i = 0; i < run; ++i) {
      if (const uint32_t key = keys[i * kWarpSize]; key > best_key) best_key = key, best = i;
    }
    const uint32_t leaders = ballot(best_key == largest_key(best_key));
    if ((leaders & -leaders) == 1U << lane_index()) keys[best * kWarpSize] = 0, ranked[rank] = first + best;
  }
  sync_warp();
}

// By one warp.
__device__ void write_choices(const ExpertsArgs& args, const ExpertWork& work, int row, const float* logits,
                              const int* ranked) {
  const Routing& routing = work.form.routing;
  const auto score = [&](int expert) {
    return routing.sigmoid ? sigmoid(logits[expert]) : __expf(logits[expert] - logits[ranked[0]]);
  };
  float total = 0;
  for (int i = lane_index(); i < (routing.normalized ? routing.used : routing.experts); i += kWarpSize)
    total += score(routing.normalized ? ranked[i] : i);
  total = warp_sum(total);
  for (int rank = lane_index(); rank < work.form.per_row; rank += kWarpSize) {
    Choice choice{routing.experts, routing.shared == SharedExpert::gated ? sigmoid(logits[routing.experts]) : 1};
    if (rank < routing.used)
      choice = {ranked[rank], score(ranked[rank]) / total * (args.scales != nullptr ? args.scales[ranked[rank]] : 1)};
    const int number = row * work.form.per_row + rank;
    work.choices[number] = choice;
    if (work.lists == nullptr) continue;
    work.lists[choice.expert * work.rows + atomicAdd(work.counts + choice.expert, 1)] = number;
    work.inner_bounds[number] = {};
  }
}

// Grid: (rows, blocks that prepare a row and one more). The first few of those route the rows, with a warp for each.
__global__ void __launch_bounds__(kPrepareThreads)
    route_kernel(const __grid_constant__ ExpertsArgs args, const __grid_constant__ ExpertWork work) {
  extern __shared__ __align__(16) uint32_t memory[];
  let_next_kernel_start();
  if (blockIdx.y + 1 < gridDim.y) return prepare_row(args, work);
  wait_for_earlier_kernels();
  const Routing& routing = work.form.routing;
  const int row = blockIdx.x * routing_warps(routing) + warp_index();
  if (warp_index() >= routing_warps(routing) || row >= args.rows) return;
  const float* logits = args.logits + static_cast<size_t>(row) * routing.logits();
  uint32_t* keys = memory + warp_index() * warp_words(routing);
  auto* ranked = reinterpret_cast<int*>(keys + key_count(routing));
  rank_experts(args, routing, logits, keys, ranked);
  write_choices(args, work, row, logits, ranked);
}

}  // namespace

void route_rows(const Context& context, const ExpertsArgs& args, const ExpertWork& work) {
  const Routing& routing = work.form.routing;
  if (work.counts != nullptr)
    TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(work.counts, 0, (routing.all_experts() + 1) * sizeof(int), context.stream()));
  const dim3 blocks(args.rows, blocks_for_row(work.form.hidden) + 1);
  context.launch(route_kernel, {blocks, kPrepareThreads, routing_warps(routing) * warp_words(routing) * sizeof(int)},
                 args, work);
}

}  // namespace tidepool::cuda
