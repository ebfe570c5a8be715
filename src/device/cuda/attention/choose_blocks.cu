#include "device/cuda/attention/choose_blocks.cuh"

#include "device/cuda/attention/attention.cuh"
#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/attention/tiles.cuh"
#include "device/cuda/runtime/block_reductions.cuh"
#include "device/cuda/runtime/warpgroup.cuh"

// The choice of chunks for sparse prompt rows. A line is one row's query head.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpLines = 16;
constexpr int kListThreads = 512;
static_assert(kWarps * kWarpLines == kQueryBlockRows);

size_t most_lists(const AttentionShape& shape, const OpLimits& limits) {
  return limits.sparse ? ceil_div(limits.rows, kQueryBlockRows) * shape.kv_heads : 0;
}

// In the kernels with one block to a list, whose grid is (query blocks, kv_heads).
__device__ size_t list_index() { return blockIdx.x * gridDim.y + blockIdx.y; }
__device__ size_t kept_offset(const KvLayer& kv, const PromptRun& run) {
  return (run.first_block * gridDim.y + list_index()) * kv.chunks_per_sequence;
}

// Of eight halves in a swizzled operand: [depth / 64][columns][8 octets], with each column's octets in another order.
// Rows of memory can be copied to it in whole lines, and eight columns of one octet still lie in different banks.
constexpr int swizzled_place(int columns, int column, int octet) {
  return (octet / 8 * columns + column) * 8 + (octet ^ column) % 8;
}

// The mean keys that meet the queries at once. Hopper's products need more of them to run at full speed.
constexpr int tile_chunks(int head_size, bool warpgroups) { return warpgroups && head_size <= 256 ? 64 : 32; }

// Multiplies a warp's queries with a tile, which lies in shared memory as swizzled_place() says.
template <int kSize>
class MeanScorer {
 public:
  static constexpr int kChunks = tile_chunks(kSize, kHasWarpgroups);
  static constexpr int kMmas = kChunks / 8;
  using Scores = float[kMmas][4];  // [mma][2 * line + c] is for the tile's chunk 8 * mma + 2t + c

  // A lane loads those of lines g and g + 8, here called 0 and 1.
  __device__ void load_query(int line, const float* query) {
#pragma unroll
    for (int octet = 0; octet < kSize / kOctet; ++octet) {
      const float2 pair = reinterpret_cast<const float2*>(query + octet * kOctet)[lane_index() % 4];
      queries_[octet / 2][octet % 2 * 2 + line] = pack_halves(saturate(pair.x * kLog2E), saturate(pair.y * kLog2E));
    }
  }

  // Adds to the scores.
  __device__ void score(const uint4* tile, Scores& scores) const {
#ifdef TIDEPOOL_WARPGROUPS
    const uint64_t operand = describe_swizzled(tile);
    hold_back(scores);
    begin_products();
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i)
      start_product(scores, queries_[i], operand + swizzled_place(kChunks, 0, 2 * i));
    commit_products();
    wait_for_products<0>();
    hold_back(scores);
#else
#pragma unroll
    for (int i = 0; i < kSize / 32 * kMmas; ++i) {
      const int block = i / kMmas;
      uint32_t keys[4];
      load_matrices(keys,
                    tile + i % kMmas * 64 + swizzled_place(kChunks, lane_index() % 8, 4 * block + lane_index() / 8));
      mma(scores[i % kMmas], queries_[2 * block], keys[0], keys[1]);
      mma(scores[i % kMmas], queries_[2 * block + 1], keys[2], keys[3]);
    }
#endif
  }

 private:
  uint32_t queries_[kSize / 16][4];
};

// Adds up the shares of four mmas over the warp's lines. The lanes halve what they hold three times, and lane 4g + t is
// left with chunk 8 (g / 2) + 2t + g % 2.
__device__ float sum_over_lines(const float (*shares)[4]) {
  float held[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) held[i] = shares[i / 2][i % 2] + shares[i / 2][2 + i % 2];
#pragma unroll
  for (int count = 4; count > 0; count /= 2) {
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
    sum_chunk_masses(const ChooseBlocksArgs args, const PromptRun run, float* masses) {
  using Scorer = MeanScorer<kSize>;
  using TileScores = typename Scorer::Scores;
  constexpr int kTileChunks = Scorer::kChunks, kTileMmas = Scorer::kMmas;
  constexpr int kOctets = kSize / kOctet, kTileUnits = kTileChunks * kOctets;
  extern __shared__ __align__(1024) uint4 means[];
  begin_kernel();
  const AttentionShape& shape = args.kv.shape;
  const QueryBlock block = args.block(run, blockIdx.x);
  const int g = lane_index() / 4, t = lane_index() % 4;
  const auto row_of = [&](int line) { return warp_index() * kWarpLines + g + 8 * line; };
  if (block.candidates_begin == block.candidates_end) return;

  const int tiles = ceil_div(block.own_chunk, kTileChunks);
  const auto first_chunk = [tiles](int step) { return (step < tiles ? step : step - tiles) * kTileChunks; };
  const auto load_tile = [&](int step) {
    constexpr int kAtOnce = kWarps * kWarpSize / kOctets;
    const int own = threadIdx.x / kOctets, octet = threadIdx.x % kOctets;
    const uint4* from = reinterpret_cast<const uint4*>(args.means) + blockIdx.y * kOctets + octet;
    uint4* tile = means + (step & 1) * kTileUnits;
    int ids[kTileChunks / kAtOnce];
#pragma unroll
    for (int i = 0; i < kTileChunks / kAtOnce; ++i)
      ids[i] = chunk_id(args.kv, run.sequence, min(first_chunk(step) + own + i * kAtOnce, block.own_chunk - 1));
#pragma unroll
    for (int i = 0; i < kTileChunks / kAtOnce; ++i)
      copy_async(tile + swizzled_place(kTileChunks, own + i * kAtOnce, octet),
                 from + ids[i] * shape.kv_heads * kOctets);
    commit_copies();
  };
  load_tile(0);
  Scorer scorer;
#pragma unroll
  for (int line = 0; line < 2; ++line) {
    const size_t row = block.first_row + min(row_of(line), block.rows - 1);
    scorer.load_query(line, args.queries + (row * shape.heads + blockIdx.y * shape.group() + blockIdx.z) * kSize);
  }
  const auto score = [&](int step, TileScores& scores) {
    wait_for_copies<0>();
#ifdef TIDEPOOL_WARPGROUPS
    show_stores_to_products();
#endif
    __syncthreads();
    if (step + 1 < 2 * tiles) load_tile(step + 1);
    scorer.score(means + (step & 1) * kTileUnits, scores);
    const int left = block.own_chunk - first_chunk(step);
    if (left >= kTileChunks) return;
#pragma unroll
    for (int i = 0; i < 4 * kTileMmas; ++i)
      scores[i / 4][i % 4] = i / 4 * 8 + 2 * t + i % 2 < left ? scores[i / 4][i % 4] : -INFINITY;
  };

  float peaks[2] = {kNoScore, kNoScore};
  float sums[2] = {};
  for (int step = 0; step < tiles; ++step) {
    TileScores scores = {};
    score(step, scores);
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
  for (int step = tiles; step < 2 * tiles; ++step) {
    TileScores scores = {};
    score(step, scores);
#pragma unroll
    for (int i = 0; i < 4 * kTileMmas; ++i)
      scores[i / 4][i % 4] = fast_exp2(scores[i / 4][i % 4] - log_sums[i % 4 / 2]);
#pragma unroll
    for (int first = 0; first < kTileMmas; first += 4) {
      const float share = sum_over_lines(scores + first);
      if (const int chunk = first_chunk(step) + (first + g / 2) * 8 + 2 * t + g % 2; chunk < block.own_chunk)
        atomicAdd(masses + chunk, share);
    }
  }
}

// The least mass that is kept. Floats that are not negative are ordered as their bits are, so the largest one that too
// many candidates reach is found a bit at a time.
__device__ float find_bar(const ChooseBlocksArgs& args, const QueryBlock& block, const float* masses) {
  float largest = 0;
  for (int chunk = threadIdx.x; chunk < block.own_chunk; chunk += kListThreads) largest = fmaxf(largest, masses[chunk]);
  const float bar = args.sparsity.alpha * block_max<kListThreads>(largest);
  const int most = args.most_kept(block);
  if (most == block.candidates_end - block.candidates_begin) return bar;
  int best_dropped = 0;
  for (int bit = 1 << 30; bit > 0; bit /= 2) {
    const float tried = __int_as_float(best_dropped | bit);
    int count = 0;
    for (int chunk = block.candidates_begin + threadIdx.x; chunk < block.candidates_end; chunk += kListThreads)
      count += masses[chunk] >= tried ? 1 : 0;
    best_dropped |= block_sum<kListThreads>(count) > most ? bit : 0;
  }
  return fmaxf(bar, __int_as_float(best_dropped + 1));
}

// One block to a list.
__global__ void __launch_bounds__(kListThreads)
    mark_chunks(const ChooseBlocksArgs args, const PromptRun run, const float* masses) {
  begin_kernel();
  const QueryBlock block = args.block(run, blockIdx.x);
  masses += list_index() * args.kv.chunks_per_sequence;
  const bool ranks = args.means != nullptr;
  const float bar = ranks ? find_bar(args, block, masses) : 0;
  uint8_t* kept = args.kept + kept_offset(args.kv, run);
  int count = 0;
  for (int chunk = threadIdx.x; chunk < ceil_div(run.end, kChunkTokens); chunk += kListThreads) {
    const bool keeps = block.is_candidate(chunk) ? ranks && masses[chunk] >= bar : chunk < block.end_chunk;
    kept[chunk] = keeps ? 1 : 0;
    count += keeps ? 1 : 0;
  }
  count = block_sum<kListThreads>(count);
  if (threadIdx.x != 0) return;
  atomicAdd(&args.counters->visible, static_cast<unsigned long long>(block.end_chunk));
  atomicAdd(&args.counters->kept, static_cast<unsigned long long>(count));
}

// One block to a list.
__global__ void __launch_bounds__(kListThreads)
    list_chunks(const AttendArgs args, const PromptRun run, const BlockLists lists) {
  __shared__ int warp_counts[kListThreads / kWarpSize];
  begin_kernel();
  const uint8_t* kept = args.kept + kept_offset(args.kv, run);
  const size_t list = list_index() * lists.stride;
  const int end = ceil_div(run.end, kChunkTokens);
  for (int first = 0, count = 0; first <= end; first += kListThreads) {
    const int chunk = first + threadIdx.x;
    const bool keeps = chunk < end && kept[chunk] != 0;
    const unsigned keepers = ballot(keeps);
    if (lane_index() == 0) warp_counts[warp_index()] = __popc(keepers);
    __syncthreads();
    const int earlier = warp_sum(lane_index() < warp_index() ? warp_counts[lane_index()] : 0);
    const int place = count + earlier + __popc(keepers & ((1U << lane_index()) - 1));
    if (chunk <= end) lists.before[list + chunk] = place;
    if (keeps) lists.chunks[list + place] = chunk, lists.needed[chunk] = 1;
    count += block_sum<kListThreads>(keeps ? 1 : 0);
  }
}

}  // namespace

BlockLists::BlockLists(Arena& arena, const AttentionShape& shape, const OpLimits& limits)
    : stride(limits.sparse ? ceil_div(limits.context, kChunkTokens) + 1 : 0),
      chunks(arena.take<int32_t>(most_lists(shape, limits) * stride)),
      before(arena.take<int32_t>(most_lists(shape, limits) * stride)),
      needed(arena.take<uint8_t>(stride)) {}

std::vector<uint8_t> BlockLists::make(const Context& context, const AttendArgs& args, const PromptRun& run) const {
  const int end = ceil_div(run.end, kChunkTokens);
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(needed, 0, end, context.stream()));
  context.launch(list_chunks, {dim3(run.blocks, args.kv.shape.kv_heads), kListThreads}, args, run, *this);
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
                        2 * tile_chunks(size(), context_.has_warpgroups()) * size() * sizeof(half)};
        context_.launch(sum_chunk_masses<size()>, grid, args, run, masses);
      });
    }
    context_.launch(mark_chunks, {dim3(run.blocks, shape.kv_heads), kListThreads}, args, run, masses);
  });
}

}  // namespace tidepool::cuda
