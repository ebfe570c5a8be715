#include <algorithm>

#include "device/cuda/experts/work.cuh"
#include "device/cuda/rows/activations.cuh"

// The experts' products on tensor cores. A block takes a group, which is some choices of one expert, through a band of
// that expert's rows. A result does not depend on the choice's place in its group, and each row adds its results in the
// order of rank, so a step repeats bit for bit.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBandOutputs = kWarps * kTileRows;
static_assert(kBandOutputs == kSliceColumns);  // so that the gate's bands fill up the last slice
constexpr int kFewMmas = 2;
constexpr int kManyMmas = 8;

struct Group {
  int expert = 0;
  const int* choices = nullptr;
  int count = 0;  // at least that many; none past the last group
};

// By each warp. Every expert's list is cut into groups of `size`, and those are numbered through. A lane counts those
// of a run of experts, so that all loads are under way together.
__device__ Group find_group(const ExpertWork& work, int number, int size) {
  const int experts = work.form.routing.all_experts();
  const int run = ceil_div(experts, kWarpSize);
  int expert = lane_index() * run;
  int own = 0;
#pragma unroll 4
  for (int i = expert; i < min(expert + run, experts); ++i) own += ceil_div(work.counts[i], size);
  const int end = inclusive_sum(own);
  const int lane = __popc(ballot(end <= number));
  if (lane == kWarpSize) return {};
  int skipped = shuffle(number - end + own, lane) * size;
  for (expert = lane * run; skipped >= work.counts[expert]; ++expert) skipped -= round_up(work.counts[expert], size);
  return {shuffle(expert, 0), work.lists + expert * work.rows + skipped, shuffle(work.counts[expert] - skipped, 0)};
}

// A group's choices and the scales of their inputs, spread over each warp's lanes. The last fills up the group.
template <int kMmas>
class Members {
 public:
  __device__ Members(const ExpertWork& work, const Group& group) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      choices_[i] = group.choices[min(i * kWarpSize + lane_index(), group.count - 1)];
      scales_[i] = work.input_scales[choices_[i] / work.form.per_row];
    }
  }

  // Of the member in column `i` of this lane's sums.
  __device__ static int member(int i) { return i / 2 * kMmaRows + 2 * quad_lane() + i % 2; }
  __device__ int choice(int i) const { return shuffle(choices_[i / kLaneColumns], member(i) % kWarpSize); }
  __device__ float input_scale(int i) const { return shuffle(scales_[i / kLaneColumns], member(i) % kWarpSize); }

 private:
  static constexpr int kHeld = ceil_div(kMmas * kMmaRows, kWarpSize);
  static constexpr int kLaneColumns = kWarpSize / kQuadLanes;  // among so many members as a warp has lanes

  int choices_[kHeld];
  float scales_[kHeld];
};

__device__ uint4* shared_stages() {
  extern __shared__ __align__(1024) uint4 stages[];
  return stages;
}

// The inputs of a group. A stage arrives while the one before it is in use. Eight threads copy a line together, which
// is one request to L2.
template <int kMmas>
class GroupStream {
 public:
  static constexpr int kRows = kMmas * kMmaRows;
  using Order = ByLine<kRows>;
  static constexpr int kLinesAtOnce = kThreads / Order::kLineEntries;
  static constexpr int kOwnRows = ceil_div(kRows, kLinesAtOnce);

  __device__ static int own_row(int i) { return own_line(i) % kRows; }

  // `rows` are the offsets of this thread's own.
  __device__ GroupStream(const uint4* inputs, const int (&rows)[kOwnRows], int columns)
      : inputs_(inputs), rows_(rows), stages_(ceil_div(columns, kStageColumns)) {
    __syncthreads();  // an earlier stream is done with
    fetch(0);
  }

  // By the whole block.
  __device__ const uint4* next() {
    wait_for_copies<0>();
#ifdef TIDEPOOL_WARPGROUPS
    show_stores_to_products();
#endif
    __syncthreads();
    if (taken_ + 1 < stages_) fetch(taken_ + 1);
    return place(taken_++);
  }

 private:
  __device__ static uint4* place(int stage) { return shared_stages() + (stage & 1) * stage_size(kMmas); }

  __device__ static unsigned own_line(int i) { return i * kLinesAtOnce + threadIdx.x % kThreads / Order::kLineEntries; }

  __device__ void fetch(int stage) const {
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      const int entry = own_line(i) / kRows * Order::kLineEntries + threadIdx.x % Order::kLineEntries;
      copy_async(place(stage) + Order::place(entry, own_row(i)),
                 inputs_ + rows_[i % kOwnRows] + stage * kStageEntries + entry);
    }
    commit_copies();
  }

  const uint4* inputs_;
  const int (&rows_)[kOwnRows];
  int stages_;
  int taken_ = 0;
};

// No block sees all of a choice's inner values. So the first pass takes their scale to be 1 and finds their bounds,
// and the second computes again the rare groups in which some scale is not.
enum class Pass : uint8_t { inner, rescaled_inner, down };

// By each warp.
__device__ bool needs_rescaling(const ExpertWork& work, const Group& group, int size) {
  bool own = false;
  for (int member = lane_index(); member < min(group.count, size); member += kWarpSize) {
    own |= work.inner_bounds[group.choices[member]].product_scale() != 1;
  }
  return ballot(own) != 0;
}

// An activated gate or an up projection, as it goes into their product.
__device__ float bounded(const ExpertWork& work, Pass pass, int projection, int choice, float value) {
  InnerBounds& bounds = work.inner_bounds[choice];
  if (pass == Pass::rescaled_inner) {
    const float gate_scale = bounds.gate_scale();
    return value * (projection == kGate ? half_scale_inverse(gate_scale)
                                        : gate_scale * half_scale_inverse(bounds.product_scale()));
  }
  if (fabsf(value) > InnerBounds::kUsual) {
    raise_magnitude(projection == kGate ? &bounds.gate : &bounds.up, fabsf(value));
    work.counts[work.form.routing.all_experts()] = 1;
  }
  return value;
}

// By the whole block. A lane's values lie scattered over a row's entries, so they are gathered in shared memory.
template <int kMmas>
__device__ void store_inner(const ExpertWork& work, const Group& group, int band, const half2 (&values)[2 * kMmas]) {
  constexpr int kEntries = kSliceColumns / 8;
  constexpr int kStride = kEntries + 1;  // spreads the members over the banks
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kMmas; ++i) {
    auto* row = reinterpret_cast<half*>(shared_stages() + Members<kMmas>::member(i) * kStride);
    const int output = warp_index() * kTileRows + quad_index();
    row[entry_place(output)] = __low2half(values[i]);
    row[entry_place(output + kQuads)] = __high2half(values[i]);
  }
  __syncthreads();
  const int entry = threadIdx.x % kEntries;
#pragma unroll
  for (int member = threadIdx.x / kEntries; member < kMmas * kMmaRows; member += kThreads / kEntries) {
    if (member >= group.count) break;
    uint4* row = work.inner + static_cast<size_t>(group.choices[member]) * work.entries(work.form.widest);
    row[band / 8 + entry] = shared_stages()[member * kStride + entry];
  }
}

// Grid: (bands from `first_output` on, groups). Only Hopper has shared memory for two blocks with large groups.
template <int kMmas>
__global__ void __launch_bounds__(kThreads, kHasWarpgroups || kMmas == kFewMmas ? 2 : 1)
    multiply_group(const __grid_constant__ ExpertWork work, Pass pass, int first_output) {
  begin_kernel();
  const ExpertForm& form = work.form;
  if (pass == Pass::rescaled_inner && work.counts[form.routing.all_experts()] == 0) return;
  const Group group = find_group(work, blockIdx.y, kMmas * kMmaRows);
  const ExpertLayout& layout = work.layout(group.expert);
  const bool down = pass == Pass::down;
  const int inputs = down ? layout.width : form.hidden;
  const int outputs = down ? form.hidden : layout.width;
  const int band = first_output + blockIdx.x * kBandOutputs;
  if (group.count == 0 || band >= outputs) return;
  if (pass == Pass::rescaled_inner && !needs_rescaling(work, group, kMmas * kMmaRows)) return;
  const int first = band + warp_index() * kTileRows;
  int rows[GroupStream<kMmas>::kOwnRows];
#pragma unroll
  for (int i = 0; i < GroupStream<kMmas>::kOwnRows; ++i) {
    const int choice = group.choices[min(GroupStream<kMmas>::own_row(i), group.count - 1)];
    rows[i] = down ? choice * work.entries(form.widest) : choice / form.per_row * work.entries(form.hidden);
  }
  const Members<kMmas> members(work, group);

  half2 inner[2 * kMmas] = {};  // the gates, and then their products with the up projections
#pragma unroll 1
  for (int projection = down ? kDown : kGate; projection <= (down ? kDown : kUp); ++projection) {
    float sums[kMmas][4] = {};
    float undo = 1;
    GroupStream<kMmas> stream(down ? work.inner : work.inputs, rows, inputs);
    const std::byte* matrix = work.matrix(group.expert, projection);
    with_step(layout.types[projection], [&]<TensorType kType>(Step<kType> step) {
      constexpr WeightLayout kLayout = layout_of(kType);
      const int tile = min(first, outputs - 1) / kTileRows;
      multiply_tile(step, work.gain, matrix + tile * kLayout.tile_bytes(inputs), kLayout.steps(inputs), stream, sums);
      if (kLayout.scaling != Scaling::none) undo = work.gain.undo;
    });
    if (first >= outputs) undo = 0;
#pragma unroll
    for (int i = 0; i < 2 * kMmas; ++i) {
      const int choice = members.choice(i);
      const float scale = down ? undo : undo * members.input_scale(i);
      float2 values{sums[i / 2][i % 2] * scale, sums[i / 2][2 + i % 2] * scale};
      if (down) {
        float* out = work.results + static_cast<size_t>(choice) * work.slab + first - first_output + quad_index();
        if (members.member(i) < group.count) out[0] = values.x, out[kQuads] = values.y;
        continue;
      }
      if (projection == kGate) values = {activate(form.activation, values.x), activate(form.activation, values.y)};
      const float2 gates = projection == kGate ? float2{1, 1} : __half22float2(inner[i]);
      inner[i] = __floats2half2_rn(gates.x * bounded(work, pass, projection, choice, values.x),
                                   gates.y * bounded(work, pass, projection, choice, values.y));
    }
  }
  if (!down) store_inner<kMmas>(work, group, band, inner);
}

// Grid: (rows, outputs of the slab / kThreads).
__global__ void __launch_bounds__(kThreads)
    add_results(const __grid_constant__ ExpertWork work, int first_output, float* out) {
  begin_kernel();
  const size_t row = blockIdx.x;
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= min(work.slab, work.form.hidden - first_output)) return;
  float sum = 0;
#pragma unroll 4
  for (size_t choice = row * work.form.per_row; choice < (row + 1) * work.form.per_row; ++choice) {
    const float weight = work.choices[choice].weight * work.inner_bounds[choice].product_scale();
    sum += weight * work.results[choice * work.slab + column];
  }
  out[row * work.form.hidden + first_output + column] += sum;
}

}  // namespace

void multiply_groups(const Context& context, const ExpertWork& work, float* out) {
  const ExpertForm& form = work.form;
  const bool many = work.rows * form.routing.used > kFewMmas * kMmaRows * form.routing.experts;
  const int mmas = many ? kManyMmas : kFewMmas;
  const int choices = work.rows * form.per_row;
  const int groups = std::min(choices, choices / (mmas * kMmaRows) + form.routing.all_experts());
  const auto multiply = [&](Pass pass, int first_output, int outputs) {
    const Grid grid{dim3(ceil_div(outputs, kBandOutputs), groups), kThreads, 2 * stage_size(mmas) * sizeof(uint4)};
    context.launch(many ? multiply_group<kManyMmas> : multiply_group<kFewMmas>, grid, work, pass, first_output);
  };
  multiply(Pass::inner, 0, form.widest);
  multiply(Pass::rescaled_inner, 0, form.widest);
  for (int first = 0; first < form.hidden; first += work.slab) {
    multiply(Pass::down, first, work.slab);
    context.launch(add_results, {dim3(work.rows, ceil_div(work.slab, kThreads)), kThreads}, work, first, out);
  }
}

}  // namespace tidepool::cuda
