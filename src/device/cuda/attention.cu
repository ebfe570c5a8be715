#include "device/cuda/attention.cuh"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"
#include "device/cuda/attention_tiles.cuh"

namespace tidepool::cuda {
namespace {

constexpr int kSliceThreads = kSliceSize / 4;
constexpr int kTeams = 16;  // of kSliceThreads, in a block

// Four dimensions of one part of a softmax.
struct Part {
  float4 weighted{};
  float2 total{kNoScore, 0};

  __device__ void add(const Part& other) {
    const float peak = fmaxf(total.x, other.total.x);
    const float keep = fast_exp2(total.x - peak);
    const float take = fast_exp2(other.total.x - peak);
    weighted = {weighted.x * keep + other.weighted.x * take, weighted.y * keep + other.weighted.y * take,
                weighted.z * keep + other.weighted.z * take, weighted.w * keep + other.weighted.w * take};
    total = {peak, total.y * keep + other.total.y * take};
  }
};

// Block: (kSliceThreads, teams that share the splits of one slice, slices).
__global__ void __launch_bounds__(kSliceThreads* kTeams)
    merge_splits(const AttendArgs args, const SplitSoftmax softmax) {
  constexpr int kLoads = 4;
  __shared__ float4 team_weighted[kTeams][kSliceThreads];
  __shared__ float2 team_totals[kTeams];
  const AttentionShape& shape = args.kv.shape;
  const int slices = shape.head_size / kSliceSize;
  const int lines = softmax.rows * shape.heads;
  const int slice = blockIdx.x * blockDim.z + threadIdx.z;
  const bool active = slice < lines * slices;
  const int line = active ? slice / slices : 0;
  const int dimension = slice % slices * kSliceSize + threadIdx.x * 4;
  const size_t row = softmax.first_row + line / shape.heads;
  const int head = line % shape.heads;
  begin_kernel();

  float4 gate{};
  if (args.projections.gated) {
    gate = *reinterpret_cast<const float4*>(args.projections.data + row * args.projections.row_size(shape) +
                                            (2 * head + 1) * shape.head_size + dimension);
  }
  const int used = !active ? 0 : softmax.used != nullptr ? softmax.used[line / shape.group()] : softmax.splits;
  Part own;
  for (int first = threadIdx.y; first < used; first += kLoads * blockDim.y) {
    Part parts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int split = first + i * blockDim.y;
      const size_t at = static_cast<size_t>(split) * lines + line;
      if (split >= used) continue;
      parts[i] = {*reinterpret_cast<const float4*>(softmax.weighted + at * shape.head_size + dimension),
                  softmax.totals[at]};
    }
#pragma unroll
    for (const Part& part : parts) own.add(part);
  }

  const int team = threadIdx.z * blockDim.y + threadIdx.y;
  team_weighted[team][threadIdx.x] = own.weighted;
  if (threadIdx.x == 0) team_totals[team] = own.total;
  __syncthreads();
  if (!active || threadIdx.y != 0) return;
#pragma unroll 4
  for (int i = 1; i < min(used, blockDim.y); ++i)
    own.add({team_weighted[team + i][threadIdx.x], team_totals[team + i]});

  const auto result = [&](float weighted, float logit) {
    return __fdividef(weighted, own.total.y * (args.projections.gated ? 1 + __expf(-logit) : 1));
  };
  *reinterpret_cast<float4*>(args.out + (row * shape.heads + head) * shape.head_size + dimension) = {
      result(own.weighted.x, gate.x), result(own.weighted.y, gate.y), result(own.weighted.z, gate.z),
      result(own.weighted.w, gate.w)};
}

}  // namespace

void finish_softmax(const Context& context, const AttendArgs& args, const SplitSoftmax& softmax) {
  const int teams = softmax.used != nullptr ? kTeams : std::min<int>(std::bit_floor<unsigned>(softmax.splits), kTeams);
  const int slices = softmax.rows * args.kv.shape.heads * (args.kv.shape.head_size / kSliceSize);
  const dim3 threads(kSliceThreads, teams, kTeams / teams);
  context.launch(merge_splits, {dim3(ceil_div<int>(slices, threads.z)), threads}, args, softmax);
}

size_t attention_workspace_bytes(const OpLimits& limits) {
  size_t bytes = 0;
  for (const AttentionShape& shape : limits.attention) {
    bytes = std::max({bytes, Attention::choose_bytes(shape, limits), Attention::fetch_bytes(shape, limits),
                      Attention::generated_bytes(shape, limits), Attention::prompt_bytes(shape, limits)});
  }
  return bytes;
}

CopyLane::CopyLane() {
  cudaStream_t stream = nullptr;
  TIDEPOOL_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  stream_.reset(stream);
  cudaEvent_t event = nullptr;
  TIDEPOOL_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  event_.reset(event);
}

void CopyLane::order(cudaStream_t first, cudaStream_t second) const {
  TIDEPOOL_CUDA_CHECK(cudaEventRecord(event_.get(), first));
  TIDEPOOL_CUDA_CHECK(cudaStreamWaitEvent(second, event_.get()));
}

void Attention::attend(const AttendArgs& args) {
  if (args.batch.generated_rows > 0) attend_generated(args);
  for (const Span& span : args.batch.prompts) attend_prompt(args, span);
}

}  // namespace tidepool::cuda
