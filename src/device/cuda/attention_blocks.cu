#include "device/cuda/attention_blocks.cuh"

#include "device/cuda/attention.cuh"
#include "device/cuda/attention_tiles.cuh"
#include "device/cuda/kv_pages.cuh"

// The choice of chunks for sparse prompt rows. A line is one row's query head, as in attention_prompt.cu.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpLines = 16;
constexpr int kTileMmas = 4;
constexpr int kTileChunks = 8 * kTileMmas;
static_assert(kWarps * kWarpLines == kQueryBlockRows);

size_t most_lists(const AttentionShape& shape, const OpLimits& limits) {
  return limits.sparse ? ceil_div(limits.rows, kQueryBlockRows) * shape.kv_heads : 0;
}

// In the kernels with one block to a list, whose grid is (query blocks, kv_heads).
__device__ size_t list_index() { return blockIdx.x * gridDim.y + blockIdx.y; }
__device__ size_t kept_offset(const KvLayer& kv, const PromptRun& run) {
  return (run.first_block * gridDim.y + list_index()) * kv.chunks_per_sequence;
}

// Mean keys lie in shared memory as [mma][block of dimensions][lane].
constexpr int tile_units(int head_size) { return kTileChunks * head_size / kOctet; }

// [mma][2 * line + c] is for the tile's chunk 8 * mma + 2t + c.
using TileScores = float[kTileMmas][4];

// Adds up over the warp's lines. The lanes halve what they hold three times, and lane 4g + t is left with chunk
// 8 (g / 2) + 2t + g % 2.
__device__ float sum_over_lines(const TileScores& shares) {
  float held[2 * kTileMmas];
#pragma unroll
  for (int i = 0; i < 2 * kTileMmas; ++i) held[i] = shares[i / 2][i % 2] + shares[i / 2][2 + i % 2];
#pragma unroll
  for (int count = kTileMmas; count > 0; count /= 2) {
    const bool upper = (lane_index() & 4 * count) != 0;
#pragma unroll
    for (int i = 0; i < count; ++i)
      held[i] = (upper ? held[count + i] : held[i]) + shuffle_xor(upper ? held[i] : held[count + i], 4 * count);
  }
  return held[0];
}

// Grid: (query blocks, kv_heads, group). Two passes over the mean keys: the first sums up each line's softmax, and the
// second shares it out. `masses` is [list][chunks_per_sequence], and starts at zero. Shared memory holds two tiles.
template <int kSize>
__global__ void __launch_bounds__(kWarps* kWarpSize, kSize > 256 ? 1 : 2)
    weigh_means(const ChooseBlocksArgs args, const PromptRun run, float* masses) {
  constexpr int kBlocks = kSize / kKvBlock;
  extern __shared__ uint4 means[];
  begin_kernel();
  const AttentionShape& shape = args.kv.shape;
  const QueryBlock block = args.block(run, blockIdx.x);
  const int g = lane_index() / 4, t = lane_index() % 4;
  const auto row_of = [&](int line) { return warp_index() * kWarpLines + g + 8 * line; };
  if (block.candidates_begin == block.candidates_end) return;

  const int tiles = ceil_div(block.own_chunk, kTileChunks);
  const auto first_chunk = [tiles](int turn) { return (turn < tiles ? turn : turn - tiles) * kTileChunks; };
  const auto load_tile = [&](int turn) {
    const int mma = warp_index() % kTileMmas;
    const size_t id = chunk_id(args.kv, run.sequence, min(first_chunk(turn) + 8 * mma + g, block.own_chunk - 1));
    const auto* mean = reinterpret_cast<const uint4*>(args.means + (id * shape.kv_heads + blockIdx.y) * kSize) + t;
    uint4* to = means + (turn & 1) * tile_units(kSize) + mma * kBlocks * kWarpSize + lane_index();
#pragma unroll
    for (int i = warp_index() / kTileMmas; i < kBlocks; i += kWarps / kTileMmas)
      copy_async(to + i * kWarpSize, mean + 4 * i);
    commit_copies();
  };
  load_tile(0);
  QueryFragments<kSize> queries;
#pragma unroll
  for (int line = 0; line < 2; ++line) {
    const size_t row = block.first_row + min(row_of(line), block.rows - 1);
    queries.load(line, args.queries + (row * shape.heads + blockIdx.y * shape.group() + blockIdx.z) * kSize);
  }
  const auto score = [&](int turn, TileScores& scores) {
    wait_for_copies<0>();
    __syncthreads();
    if (turn + 1 < 2 * tiles) load_tile(turn + 1);
    const uint4* tile = means + (turn & 1) * tile_units(kSize) + lane_index();
#pragma unroll
    for (int i = 0; i < kBlocks * kTileMmas; ++i) {
      const uint4 octet = tile[(i % kTileMmas * kBlocks + i / kTileMmas) * kWarpSize];
      mma(scores[i % kTileMmas], queries.blocks[i / kTileMmas][0], octet.x, octet.y);
      mma(scores[i % kTileMmas], queries.blocks[i / kTileMmas][1], octet.z, octet.w);
    }
    const int left = block.own_chunk - first_chunk(turn) - 2 * t;
#pragma unroll
    for (int i = 0; i < 4 * kTileMmas; ++i)
      scores[i / 4][i % 4] = i / 4 * 8 + i % 2 < left ? scores[i / 4][i % 4] : -INFINITY;
  };

  float peaks[2] = {kNoScore, kNoScore};
  float sums[2] = {};
  for (int turn = 0; turn < tiles; ++turn) {
    TileScores scores = {};
    score(turn, scores);
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      float top = peaks[line];
#pragma unroll
      for (const auto& four : scores) top = fmaxf(top, fmaxf(four[2 * line], four[2 * line + 1]));
      sums[line] *= fast_exp2(peaks[line] - top);
#pragma unroll
      for (const auto& four : scores)
        sums[line] += fast_exp2(four[2 * line] - top) + fast_exp2(four[2 * line + 1] - top);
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
  for (int turn = tiles; turn < 2 * tiles; ++turn) {
    TileScores scores = {};
    score(turn, scores);
#pragma unroll
    for (int i = 0; i < 4 * kTileMmas; ++i)
      scores[i / 4][i % 4] = fast_exp2(scores[i / 4][i % 4] - log_sums[i % 4 / 2]);
    const float share = sum_over_lines(scores);
    if (const int chunk = first_chunk(turn) + g / 2 * 8 + 2 * t + g % 2; chunk < block.own_chunk)
      atomicAdd(masses + chunk, share);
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
        const Grid grid{dim3(run.blocks, shape.kv_heads, shape.group()), kWarps * kWarpSize,
                        2 * tile_units(size()) * sizeof(uint4)};
        context_.launch(weigh_means<size()>, grid, args, run, masses);
      });
    }
    context_.launch(mark_chunks, {dim3(run.blocks, shape.kv_heads), kWarpSize}, args, run, masses);
  });
}

}  // namespace tidepool::cuda
