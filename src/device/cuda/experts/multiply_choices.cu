#include "device/cuda/experts/work.cuh"
#include "device/cuda/rows/activations.cuh"

// The experts' products where rows seldom share one, as in decoding. Each choice reads its expert for itself, with the
// arithmetic of row_product.cuh.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kPrefetchedSteps = 8;

using WarpSums = float[kWarps][kTileRows];

// By a warp, for one of so many shares of a tile's steps. A lane gets its terms for its two rows.
__device__ float2 multiply_share(TensorType type, const std::byte* matrix, int tile, int inputs,
                                 const InputSlice* slices, int share, int shares) {
  float sums[1][2] = {};
  with_step(type, [&]<TensorType kType>(Step<kType> step) {
    constexpr WeightLayout kLayout = layout_of(kType);
    const int steps = kLayout.steps(inputs);
    const int first = steps * share / shares, end = steps * (share + 1) / shares;
    const std::byte* weights = matrix + (static_cast<size_t>(tile) * steps + first) * kLayout.step_bytes();
    if (lane_index() == 0 && end - first > 1)
      prefetch_run(weights + kLayout.step_bytes(), min(end - first - 1, kPrefetchedSteps) * kLayout.step_bytes());
#pragma unroll 1
    for (int i = first; i < end; ++i, weights += kLayout.step_bytes()) {
      step.load(weights);
      add_step(step, slices + i * kLayout.slices(), sums);
    }
  });
  return {sums[0][0], sums[0][1]};
}

__device__ void gather_sums(float2 own, WarpSums& sums) {
  own = {warp_sum<kQuadLanes>(own.x), warp_sum<kQuadLanes>(own.y)};
  if (quad_lane() == 0) sums[warp_index()][quad_index()] = own.x, sums[warp_index()][kQuads + quad_index()] = own.y;
  __syncthreads();
}

// Grid: (groups of outputs, choices). Warps are [gate, up][two tiles][shares].
__global__ void __launch_bounds__(kThreads, 2) gate_choices(const __grid_constant__ ExpertWork work) {
  constexpr int kShares = kWarps / 4;
  __shared__ WarpSums sums;
  begin_kernel();
  const ExpertForm& form = work.form;
  const int expert = work.choices[blockIdx.y].expert;
  const ExpertLayout& layout = work.layout(expert);
  const int projection = warp_index() / (2 * kShares);
  float2 own{};
  if (blockIdx.x * kGroupColumns < layout.width) {  // the others fill up the last slice
    own = multiply_share(layout.types[projection], work.matrix(expert, projection),
                         2 * blockIdx.x + warp_index() / kShares % 2, form.hidden,
                         work.input_slices + blockIdx.y / form.per_row * work.slices(form.hidden),
                         warp_index() % kShares, kShares);
  }
  gather_sums(own, sums);
  if (warp_index() > 0) return;

  float totals[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kShares; ++i)
    totals[i / kShares] +=
        sums[(i / kShares * 2 + lane_index() / kTileRows) * kShares + i % kShares][lane_index() % kTileRows];
  const float output = activate(form.activation, totals[kGate]) * totals[kUp];
  float values[kRunColumns];
#pragma unroll
  for (int i = 0; i < kRunColumns; ++i) values[i] = shuffle(output, quad_lane() * kRunColumns + i);
  const int first_run = blockIdx.x * kGroupRuns;
  round_run(values, first_run + lane_index(), first_run + kGroupRuns,
            work.inner_slices + blockIdx.y * work.slices(form.widest));
}

// Grid: (tiles of outputs, rows). The warps share out the row's choices.
__global__ void __launch_bounds__(kThreads, 2) add_choices(const __grid_constant__ ExpertWork work, float* out) {
  __shared__ WarpSums sums;
  begin_kernel();
  const ExpertForm& form = work.form;
  float* output = out + blockIdx.y * form.hidden + blockIdx.x * kTileRows + threadIdx.x;
  float total = threadIdx.x < kTileRows ? *output : 0;
  const int shares = max(kWarps / form.per_row, 1);
  float2 own{};
  for (int task = warp_index(); task < form.per_row * shares; task += kWarps) {
    const int number = blockIdx.y * form.per_row + task / shares;
    const Choice choice = work.choices[number];
    const ExpertLayout& layout = work.layout(choice.expert);
    const float2 terms =
        multiply_share(layout.types[kDown], work.matrix(choice.expert, kDown), blockIdx.x, layout.width,
                       work.inner_slices + number * work.slices(form.widest), task % shares, shares);
    own = {own.x + choice.weight * terms.x, own.y + choice.weight * terms.y};
  }
  gather_sums(own, sums);
  if (threadIdx.x >= kTileRows) return;
  for (const auto& warp : sums) total += warp[threadIdx.x];
  *output = total;
}

}  // namespace

void multiply_choices(const Context& context, const ExpertWork& work, float* out) {
  const ExpertForm& form = work.form;
  const int groups = work.slices(form.widest) * kQuadLanes;
  context.launch(gate_choices, {dim3(groups, work.rows * form.per_row), kThreads}, work);
  context.launch(add_choices, {dim3(form.hidden / kTileRows, work.rows), kThreads}, work, out);
}

}  // namespace tidepool::cuda
