#include "device/cuda/attention_blocks.cuh"

#include "device/cuda/attention.cuh"
#include "device/cuda/attention_tiles.cuh"
#include "device/cuda/kv_pages.cuh"

// The choice of chunks for sparse prompt rows. A line is one row's query head, as in attention_prompt.cu.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpLines = 16;
constexpr int kTileChunks = 8;  // the columns of an mma
static_assert(kWarps * kWarpLines == kQueryBlockRows);

size_t most_lists(const AttentionShape& shape, const OpLimits& limits) {
  return limits.sparse ? ceil_div(limits.rows, kQueryBlockRows) * shape.kv_heads : 0;
}

// In the kernels with one block to a list, whose grid is (query blocks, kv_heads).
__device__ size_t list_index() { return blockIdx.x * gridDim.y + blockIdx.y; }
__device__ size_t kept_offset(const KvLayer& kv, const PromptRun& run) {
  return (run.first_block * gridDim.y + list_index()) * kv.chunks_per_sequence;
}

// Grid: (query blocks, kv_heads, group). Two passes over the mean keys: the first sums up each line's softmax, and the
// second shares it out. `masses` is [list][chunks_per_sequence], and starts at zero.
template <int kSize>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    weigh_means(const ChooseBlocksArgs args, const PromptRun run, float* masses) {
  constexpr int kBlocks = kSize / kKvBlock;
  begin_kernel();
  const AttentionShape& shape = args.kv.shape;
  const QueryBlock block = args.block(run, blockIdx.x);
  const int g = lane_index() / 4, t = lane_index() % 4;
  const auto row_of = [&](int line) { return warp_index() * kWarpLines + g + 8 * line; };
  if (warp_index() * kWarpLines >= block.rows || block.candidates_begin == block.candidates_end) return;

  QueryFragments<kSize> queries;
#pragma unroll
  for (int line = 0; line < 2; ++line) {
    const size_t row = block.first_row + min(row_of(line), block.rows - 1);
    queries.load(line, args.queries + (row * shape.heads + blockIdx.y * shape.group() + blockIdx.z) * kSize);
  }
  // scores[2 * line + c] is for chunk first + 2t + c.
  const auto score = [&](int first, float(&scores)[4]) {
    const size_t id = chunk_id(args.kv, run.sequence, min(first + g, block.own_chunk - 1));
    const auto* mean = reinterpret_cast<const uint4*>(args.means + (id * shape.kv_heads + blockIdx.y) * kSize) + t;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const uint4 octet = mean[4 * i];
      mma(scores, queries.blocks[i][0], octet.x, octet.y);
      mma(scores, queries.blocks[i][1], octet.z, octet.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = first + 2 * t + i % 2 < block.own_chunk ? scores[i] : -INFINITY;
  };

  float peaks[2] = {kNoScore, kNoScore};
  float sums[2] = {};
#pragma unroll 2
  for (int first = 0; first < block.own_chunk; first += kTileChunks) {
    float scores[4] = {};
    score(first, scores);
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float a = scores[2 * line], b = scores[2 * line + 1];
      const float top = fmaxf(peaks[line], fmaxf(a, b));
      sums[line] = sums[line] * fast_exp2(peaks[line] - top) + fast_exp2(a - top) + fast_exp2(b - top);
      peaks[line] = top;
    }
  }
  float log_sums[2];
#pragma unroll
  for (int line = 0; line < 2; ++line) {
    const float top = warp_max<4>(peaks[line]);
    const float sum = warp_sum<4>(sums[line] * fast_exp2(peaks[line] - top));
    log_sums[line] = row_of(line) < block.rows ? top + log2f(sum) : INFINITY;
  }

  masses += list_index() * args.kv.chunks_per_sequence;
#pragma unroll 2
  for (int first = 0; first < block.own_chunk; first += kTileChunks) {
    float scores[4] = {};
    score(first, scores);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      float share = fast_exp2(scores[c] - log_sums[0]) + fast_exp2(scores[2 + c] - log_sums[1]);
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2) share += shuffle_xor(share, distance);
      if (const int chunk = first + 2 * t + c; g == 0 && chunk < block.own_chunk) atomicAdd(masses + chunk, share);
    }
  }
}

// The least mass that is kept. Floats that are not negative are ordered as their bits are, so the largest one that too
// many candidates reach is found a bit at a time.
__device__ float find_bar(const ChooseBlocksArgs& args, const QueryBlock& block, const float* masses) {
  float largest = 0;
  for (int chunk = lane_index(); chunk < block.own_chunk; chunk += kWarpSize) largest = fmaxf(largest, masses[chunk]);
  const float bar = args.sparsity.alpha * warp_max(largest);
  const int most = args.most_kept(block);
  if (most == block.candidates_end - block.candidates_begin) return bar;
  int best_dropped = 0;
  for (int bit = 1 << 30; bit > 0; bit /= 2) {
    const float tried = __int_as_float(best_dropped | bit);
    int count = 0;
    for (int chunk = block.candidates_begin + lane_index(); chunk < block.candidates_end; chunk += kWarpSize)
      count += masses[chunk] >= tried ? 1 : 0;
    best_dropped |= warp_sum(count) > most ? bit : 0;
  }
  return fmaxf(bar, __int_as_float(best_dropped + 1));
}

// One warp to a list.
__global__ void mark_chunks(const ChooseBlocksArgs args, const PromptRun run, const float* masses) {
  begin_kernel();
  const QueryBlock block = args.block(run, blockIdx.x);
  masses += list_index() * args.kv.chunks_per_sequence;
  const bool ranks = args.means != nullptr;
  const float bar = ranks ? find_bar(args, block, masses) : 0;
  uint8_t* kept = args.kept + kept_offset(args.kv, run);
  int count = 0;
  for (int chunk = lane_index(); chunk < ceil_div(run.end, kChunkTokens); chunk += kWarpSize) {
    const bool keeps = block.is_candidate(chunk) ? ranks && masses[chunk] >= bar : chunk < block.end_chunk;
    kept[chunk] = keeps ? 1 : 0;
    count += keeps ? 1 : 0;
  }
  count = warp_sum(count);
  if (lane_index() != 0) return;
  atomicAdd(&args.counters->visible, static_cast<unsigned long long>(block.end_chunk));
  atomicAdd(&args.counters->kept, static_cast<unsigned long long>(count));
}

// One warp to a list.
__global__ void list_chunks(const AttendArgs args, const PromptRun run, const BlockLists lists) {
  begin_kernel();
  const uint8_t* kept = args.kept + kept_offset(args.kv, run);
  const size_t list = list_index() * lists.stride;
  const int end = ceil_div(run.end, kChunkTokens);
  for (int first = 0, count = 0; first <= end; first += kWarpSize) {
    const int chunk = first + lane_index();
    const bool keeps = chunk < end && kept[chunk] != 0;
    const unsigned keepers = ballot(keeps);
    const int place = count + __popc(keepers & ((1U << lane_index()) - 1));
    if (chunk <= end) lists.before[list + chunk] = place;
    if (keeps) lists.chunks[list + place] = chunk, lists.needed[chunk] = 1;
    count += __popc(keepers);
  }
}

}  // namespace

BlockLists::BlockLists(Carver& carver, const AttentionShape& shape, const OpLimits& limits)
    : stride(limits.sparse ? ceil_div(limits.context, kChunkTokens) + 1 : 0),
      chunks(carver.take<int32_t>(most_lists(shape, limits) * stride)),
      before(carver.take<int32_t>(most_lists(shape, limits) * stride)),
      needed(carver.take<uint8_t>(stride)) {}

std::vector<uint8_t> BlockLists::make(const Context& context, const AttendArgs& args, const PromptRun& run) const {
  const int end = ceil_div(run.end, kChunkTokens);
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(needed, 0, end, context.stream()));
  context.launch(list_chunks, {dim3(run.blocks, args.kv.shape.kv_heads), kWarpSize}, args, run, *this);
  return read_back(context, needed, end);
}

size_t Attention::blocks_bytes(const AttentionShape& shape, const OpLimits& limits) {
  return most_lists(shape, limits) * ceil_div(limits.context, kChunkTokens) * sizeof(float);
}

void Attention::choose_blocks(const ChooseBlocksArgs& args) {
  const AttentionShape& shape = args.kv.shape;
  auto* masses = context_.workspace().data<float>();
  args.batch.for_each_prompt_run([&](const PromptRun& run) {
    if (run.blocks == 0) return;
    if (args.means != nullptr) {
      const size_t bytes = sizeof(float) * run.blocks * shape.kv_heads * args.kv.chunks_per_sequence;
      TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(masses, 0, bytes, context_.stream()));
      with_head_size(shape.head_size, [&](auto size) {
        const Grid grid{dim3(run.blocks, shape.kv_heads, shape.group()), kWarps * kWarpSize};
        context_.launch(weigh_means<size()>, grid, args, run, masses);
      });
    }
    context_.launch(mark_chunks, {dim3(run.blocks, shape.kv_heads), kWarpSize}, args, run, masses);
  });
}

}  // namespace tidepool::cuda
