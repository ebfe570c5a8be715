#include "device/cuda/attention/attention.cuh"

#include <algorithm>

#include "base/arithmetic.h"
#include "device/cuda/attention/kv_rotation.cuh"
#include "device/cuda/attention/tiles.cuh"

namespace tidepool::cuda {
namespace {

constexpr int kTeams = 16;  // in a block
constexpr int kRowsWithFewSplits = 12;

// A team has a thread for every four dimensions of a slice, which must hold a whole run if that is to be rotated back.
constexpr int team_size(const AttentionShape& shape) {
  return (shape.rotates_values() ? rotation_size(shape.head_size) : kSliceSize) / 4;
}

// Four dimensions of one part of a softmax.
struct Part {
  float4 weighted{};
  float2 total{kNoScore, 0};
};

// Of part(0) to part(kCount - 1).
template <int kCount, typename GetPart>
__device__ Part merge(const GetPart& part) {
  Part sum;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum.total.x = fmaxf(sum.total.x, part(i).total.x);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Part term = part(i);
    const float factor = fast_exp2(term.total.x - sum.total.x);
    sum.weighted.x += term.weighted.x * factor, sum.weighted.y += term.weighted.y * factor;
    sum.weighted.z += term.weighted.z * factor, sum.weighted.w += term.weighted.w * factor;
    sum.total.y += term.total.y * factor;
  }
  return sum;
}

// Block: (team_size(), kSharing teams that share the splits of one slice, slices).
template <int kSharing>
__global__ void __launch_bounds__(kWarpSize* kTeams) merge_splits(const AttendArgs args, const SplitSoftmax softmax) {
  constexpr int kLoads = 4;
  static_assert(kSharing == 1 || kSharing == kTeams);
  const AttentionShape& shape = args.kv.shape;
  const int slices = shape.head_size / (4 * blockDim.x);
  const int lines = softmax.rows * shape.heads;
  const int slice = blockIdx.x * blockDim.z + threadIdx.z;
  const bool active = slice < lines * slices;
  const int line = active ? slice / slices : 0;
  const int dimension = (slice % slices * blockDim.x + threadIdx.x) * 4;
  const size_t row = softmax.first_row + line / shape.heads;
  const int head = line % shape.heads;
  const int* written = softmax.used != nullptr ? softmax.used + line / shape.group() : nullptr;
  const float* logits =
      args.projections.data + row * args.projections.row_size(shape) + (2 * head + 1) * shape.head_size;
  begin_kernel();

  const int used = written != nullptr ? *written : softmax.splits;
  const float4 gate = args.projections.gated ? *reinterpret_cast<const float4*>(logits + dimension) : float4{};
  const bool counts = args.choice.unread != nullptr && row < args.batch.generated_rows && dimension == 0;
  const float unread = counts ? args.choice.unread[row * shape.heads + head] : kNotMeasured;
  Part own;
  for (int first = threadIdx.y; active && first < used; first += kLoads * kSharing) {
    Part parts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned at = (first + i * kSharing) * lines + line;
      if (first + i * kSharing >= used) continue;
      parts[i] = {*reinterpret_cast<const float4*>(softmax.weighted + size_t{at} * shape.head_size + dimension),
                  softmax.totals[at]};
    }
    own = merge<kLoads + 1>([&](int i) { return i < kLoads ? parts[i] : own; });
  }
  if constexpr (kSharing > 1) {
    __shared__ float4 weighted[kSharing][kWarpSize];
    __shared__ float2 totals[kSharing];
    weighted[threadIdx.y][threadIdx.x] = own.weighted;
    if (threadIdx.x == 0) totals[threadIdx.y] = own.total;
    __syncthreads();
    if (threadIdx.y != 0) return;
    own = merge<kSharing>([&](int i) { return Part{weighted[i][threadIdx.x], totals[i]}; });
  }
  if (!active) return;

  float values[4] = {own.weighted.x, own.weighted.y, own.weighted.z, own.weighted.w};
  if (shape.rotates_values()) rotate_back(shape.head_size, dimension, values);
  const auto result = [&](float weighted, float logit) {
    return __fdividef(weighted, own.total.y * (args.projections.gated ? 1 + __expf(-logit) : 1));
  };
  *reinterpret_cast<float4*>(args.out + (row * shape.heads + head) * shape.head_size + dimension) = {
      result(values[0], gate.x), result(values[1], gate.y), result(values[2], gate.z), result(values[3], gate.w)};
  if (unread == kNotMeasured) return;
  const float share = fminf(fast_exp2(unread * kLog2E - own.total.x) / own.total.y, 1);
  UnreadTotals& totals = args.unread_totals[args.batch.spans[args.batch.rows[row].span].sequence];
  atomicAdd(&totals.heads, 1);
  atomicAdd(&totals.units, __float2int_rn(share * UnreadTotals::kUnits));
}

}  // namespace

void finish_softmax(const Context& context, const AttendArgs& args, const SplitSoftmax& softmax) {
  // How the parts are grouped must not follow from the number of splits where some of them may be unused.
  const bool many_splits = softmax.used != nullptr ? softmax.rows < kRowsWithFewSplits : softmax.splits > kTeams;
  const int sharing = many_splits ? kTeams : 1;
  const int team = team_size(args.kv.shape);
  const int slices = softmax.rows * args.kv.shape.heads * (args.kv.shape.head_size / (4 * team));
  const Grid grid{dim3(ceil_div(slices, kTeams / sharing)), dim3(team, sharing, kTeams / sharing)};
  context.launch(sharing == 1 ? merge_splits<1> : merge_splits<kTeams>, grid, args, softmax);
}

size_t attention_workspace_bytes(const OpLimits& limits) {
  size_t bytes = 0;
  for (const AttentionShape& shape : limits.attention) {
    bytes = std::max({bytes, Attention::choose_bytes(shape, limits), Attention::fetch_bytes(shape, limits),
                      Attention::blocks_bytes(shape, limits), Attention::decode_bytes(shape, limits),
                      Attention::prefill_bytes(shape, limits)});
  }
  return bytes;
}

Attention::Attention(Context& context, const OpLimits& limits) : context_(context), limits_(limits) {
  size_t mailbox_bytes = 0;
  for (const AttentionShape& shape : limits.attention)
    mailbox_bytes = std::max(mailbox_bytes, fetch_bytes(shape, limits));
  if (limits.paged) stager_.emplace(context, mailbox_bytes);
}

void Attention::attend(const AttendArgs& args) {
  if (args.batch.generated_rows > 0) attend_decode(args);
  args.batch.for_each_prompt_run([&](const PromptRun& run) { attend_prefill(args, run); });
}

}  // namespace tidepool::cuda
