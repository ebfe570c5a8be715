#include "device/cuda/experts/work.cuh"
#include "device/cuda/matmul/prepare_rows.cuh"
#include "device/cuda/rows/activations.cuh"

// A block normalises a row for the experts' products, and chooses its experts.
namespace tidepool::cuda {
namespace {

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

// Each thread counts the experts that are ahead of its own. `keys` has room for them all, rounded up to four.
__device__ void rank_experts(const ExpertsArgs& args, const Routing& routing, const float* logits, uint32_t* keys,
                             int* ranked) {
  for (int expert = threadIdx.x; expert < round_up(routing.experts, 4); expert += kPrepareThreads) {
    keys[expert] = 0;
    if (expert >= routing.experts) break;
    const float merit = args.biases != nullptr ? sigmoid(logits[expert]) + args.biases[expert] : logits[expert];
    keys[expert] = ordered_key(merit);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < routing.experts; expert += kPrepareThreads) {
    const uint32_t own = keys[expert];
    int ahead = 0;
#pragma unroll 4
    for (int first = 0; first < routing.experts; first += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(keys + first);
      const uint32_t others[] = {four.x, four.y, four.z, four.w};
      for (int i = 0; i < 4; ++i) ahead += others[i] > (first + i < expert ? own - 1 : own) ? 1 : 0;
    }
    if (ahead < routing.used) ranked[ahead] = expert;
  }
  __syncthreads();
}

// By one warp.
__device__ void write_choices(const ExpertsArgs& args, const ExpertWork& work, const float* logits, const int* ranked) {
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
    const int number = blockIdx.x * work.form.per_row + rank;
    work.choices[number] = choice;
    if (work.lists == nullptr) continue;
    work.lists[choice.expert * work.rows + atomicAdd(work.counts + choice.expert, 1)] = number;
    work.inner_bounds[number] = {};
  }
}

// Grid: (rows, blocks that prepare a row and one that routes it).
__global__ void __launch_bounds__(kPrepareThreads)
    route_kernel(const __grid_constant__ ExpertsArgs args, const __grid_constant__ ExpertWork work) {
  extern __shared__ __align__(16) uint32_t keys[];
  let_next_kernel_start();
  if (blockIdx.y + 1 < gridDim.y) return prepare_row(args, work);
  wait_for_earlier_kernels();
  const Routing& routing = work.form.routing;
  const float* logits = args.logits + static_cast<size_t>(blockIdx.x) * routing.logits();
  auto* ranked = reinterpret_cast<int*>(keys + round_up(routing.experts, 4));
  rank_experts(args, routing, logits, keys, ranked);
  if (warp_index() == 0) write_choices(args, work, logits, ranked);
}

}  // namespace

void route_rows(const Context& context, const ExpertsArgs& args, const ExpertWork& work) {
  const Routing& routing = work.form.routing;
  if (work.counts != nullptr)
    TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(work.counts, 0, (routing.all_experts() + 1) * sizeof(int), context.stream()));
  const dim3 blocks(args.rows, blocks_for_row(work.form.hidden) + 1);
  context.launch(route_kernel, {blocks, kPrepareThreads, (round_up(routing.experts, 4) + routing.used) * sizeof(int)},
                 args, work);
}

}  // namespace tidepool::cuda
