#include <algorithm>

#include "device/cuda/attention/kv_codecs.cuh"
#include "device/cuda/recall/ranking.cuh"

// From each head's mass on each candidate page to the pages' priorities, and from those to the lists.
namespace tidepool::cuda {
namespace {

constexpr int kTileHeads = Ranking::kTileHeads;
constexpr int kWarps = Ranking::kWarps;
constexpr int kThreads = kWarps * kWarpSize;

// A selecting thread owns a run of candidates. Runs are interleaved four ranks at a time, so that loads coalesce.
__device__ int run_length(int candidates) { return round_up(ceil_div(candidates, kSelectThreads), 4); }
__device__ int rank_index(int thread, int i) { return (i / 4 * kSelectThreads + thread) * 4 + i % 4; }

// A ranking thread takes the pages of one chunk.
__device__ int first_own_page() { return (blockIdx.x * kThreads + threadIdx.x) * kChunkPages; }

__device__ int blocks_used(const Ranking& ranking, Recall::Candidates candidates) {
  return min(ceil_div(candidates.end, kWarps * kChunkPages), ranking.blocks);
}

// Ranks become unsigned keys. Other pages get zero, up to the end of the chunk.
template <typename Rank>
__device__ void store_ranks(const Ranking& ranking, Recall::Candidates candidates, const Rank& rank) {
  const int first = first_own_page();
  if (first >= candidates.end) return;
  const auto key = [&](int i) {
    return first + i >= candidates.begin && first + i < candidates.end ? ordered_key(rank(i)) : 0;
  };
  const int run = run_length(candidates.end);
  uint32_t* ranks = ranking.ranks + static_cast<size_t>(blockIdx.z * gridDim.y + blockIdx.y) * ranking.rank_stride;
  *reinterpret_cast<uint4*>(ranks + rank_index(first / run, first % run)) = {key(0), key(1), key(2), key(3)};
}

__device__ float stored_rank(const uint32_t* ranks, int run, int page) {
  return number_of(ranks[rank_index(page / run, page % run)]);
}

__device__ float noise_of(const ChooseArgs& args, int kv_head, int page) {
  return -logf(page_noise_uniform(args.layer, kv_head, page));
}

// Grid: (chunks / kThreads, kv_heads, rows).
__global__ void __launch_bounds__(kThreads) rank_pages(const ChooseArgs args, const Ranking ranking) {
  constexpr int kLoads = 4;
  __shared__ __align__(16) float totals[kMaxGroup];
  let_next_kernel_start();
  const Recall::Candidates candidates = args.candidates(ranking.first_row + blockIdx.z);
  if (blockIdx.x * kThreads * kChunkPages >= candidates.end) return wait_for_earlier_kernels();
  const int blocks = blocks_used(ranking, candidates);
  const int group = args.kv.shape.group();
  const int first_line = (blockIdx.z * gridDim.y + blockIdx.y) * group;
  const float* own_masses = ranking.page_masses + ranking.first_mass(blockIdx.z * gridDim.y + blockIdx.y, group, 0) +
                            (first_own_page() < candidates.end ? first_own_page() * group : 0);
  float noises[kChunkPages];
#pragma unroll
  for (int i = 0; i < kChunkPages; ++i)
    noises[i] = args.recall.noise_scale * kLog2E * noise_of(args, blockIdx.y, first_own_page() + i);
  wait_for_earlier_kernels();

  LogSum shares[kChunkPages];
  for (int first_head = 0; first_head < group; first_head += kTileHeads) {
    float4 masses[kTileHeads];
#pragma unroll
    for (int h = 0; h < kTileHeads && first_head + h < group; ++h)
      masses[h] = reinterpret_cast<const float4*>(own_masses)[first_head + h];
    const float* block_masses =
        ranking.block_masses + (first_line + min(first_head + warp_index(), group - 1)) * ranking.blocks;
    LogSum total;
    for (int first = lane_index(); first < blocks; first += kLoads * kWarpSize) {
      float held[kLoads];
#pragma unroll
      for (int i = 0, at = first; i < kLoads; ++i, at += kWarpSize)
        held[i] = at < blocks ? block_masses[at] : -INFINITY;
#pragma unroll
      for (const float mass : held) total.add(mass);
    }
    const float logarithm = total.logarithm_over_warp();
    if (lane_index() == 0) totals[first_head + warp_index()] = logarithm;
    __syncthreads();
#pragma unroll
    for (int h = 0; h < kTileHeads && first_head + h < group; ++h) {
      const float four[] = {masses[h].x, masses[h].y, masses[h].z, masses[h].w};
#pragma unroll
      for (int i = 0; i < kChunkPages; ++i) shares[i].add(four[i] - totals[first_head + h]);
    }
  }
  store_ranks(ranking, candidates, [&](int i) { return shares[i].logarithm() + noises[i]; });
}

// Grid: (chunks / kThreads, kv_heads, rows). Where chunks have scores, it stands in for estimating and ranking.
__global__ void __launch_bounds__(kThreads) rank_by_chunks(const ChooseArgs args, const Ranking ranking) {
  let_next_kernel_start();
  const int row = ranking.first_row + blockIdx.z;
  const Recall::Candidates candidates = args.candidates(row);
  const float* scores = args.chunk_scores + locate_row(args.batch, row).sequence * args.kv.chunks_per_sequence;
  wait_for_earlier_kernels();
  store_ranks(ranking, candidates, [&](int /*i*/) { return scores[first_own_page() / kChunkPages]; });
}

// By a block, for the ranked part of its list.
__device__ void write_log_weights(const ChooseArgs& args, const uint32_t* ranks, int run, int ranked,
                                  const int32_t* pages, float* log_weights) {
  __shared__ float lowest[kSelectThreads / kWarpSize];
  float own = INFINITY;
  for (int i = threadIdx.x; i < ranked; i += kSelectThreads) own = fminf(own, stored_rank(ranks, run, pages[i]));
  own = -warp_max(-own);
  if (lane_index() == 0) lowest[warp_index()] = own;
  __syncthreads();
  const float bar = -warp_max(-lowest[lane_index()]);
  for (int i = threadIdx.x; i < ranked; i += kSelectThreads)
    log_weights[i] = args.recall.log_weight(noise_of(args, blockIdx.x, pages[i]),
                                            (stored_rank(ranks, run, pages[i]) - bar) / kLog2E);
}

// By a warp, for one head of the block's list. The result is a natural logarithm.
__device__ float unread_mass(const Ranking& ranking, int group, Recall::Candidates candidates, const int32_t* pages) {
  const int list = blockIdx.y * gridDim.x + blockIdx.x;
  const float* of_blocks = ranking.block_masses + (list * group + warp_index()) * ranking.blocks;
  const float* of_pages = ranking.page_masses + ranking.first_mass(list, group, warp_index());
  LogSum all, read;
  for (int i = lane_index(); i < blocks_used(ranking, candidates); i += kWarpSize) all.add(of_blocks[i]);
#pragma unroll 4
  for (int i = lane_index(); i < candidates.ranked; i += kWarpSize)
    read.add(of_pages[pages[i] / kChunkPages * kChunkPages * group + pages[i] % kChunkPages]);
  const float total = all.logarithm_over_warp();
  return (total + fast_log2(fmaxf(1 - fast_exp2(read.logarithm_over_warp() - total), 0))) / kLog2E;
}

// Grid: (kv_heads, rows). A list is some older pages, then a run up to the row's own.
__global__ void __launch_bounds__(kSelectThreads) write_lists(const ChooseArgs args, const Ranking ranking) {
  let_next_kernel_start();
  const int row = ranking.first_row + blockIdx.y;
  const RowPlace place = locate_row(args.batch, row);
  const Recall::Candidates candidates = args.candidates(row);
  const int begin = candidates.begin, end = candidates.end;
  const int older = candidates.empty() ? 0 : begin + candidates.ranked;
  const int run_first = candidates.empty() ? args.kv.shape.first_visible(place.position) / kPageTokens : end;
  const int run_pages = place.stored / kPageTokens + 1 - run_first;
  const int list = row * gridDim.x + blockIdx.x;
  int32_t* pages = args.choice.pages + static_cast<size_t>(list) * args.choice.capacity;
  float* log_weights = args.choice.log_weights + static_cast<size_t>(list) * args.choice.capacity;
  const int group = args.kv.shape.group();
  const bool measures = args.measures_unread(row);
  wait_for_earlier_kernels();

  if (threadIdx.x == 0) args.choice.counts[list] = older + run_pages;
  for (int i = threadIdx.x; i < begin; i += kSelectThreads) pages[i] = i, log_weights[i] = 0;
  for (int i = threadIdx.x; i < run_pages; i += kSelectThreads)
    pages[older + i] = run_first + i, log_weights[older + i] = 0;
  if (args.choice.unread != nullptr && !measures && threadIdx.x < group)
    args.choice.unread[list * group + threadIdx.x] = kNotMeasured;
  if (older == begin) return;

  const uint32_t* ranks =
      ranking.ranks + static_cast<size_t>(blockIdx.y * gridDim.x + blockIdx.x) * ranking.rank_stride;
  const int run = run_length(end);
  const int first = threadIdx.x * run;
  const int owned = min(run, end - first);

  // Up to a context of 256K, a thread's keys stay in its registers through all passes.
  constexpr int kLoads = 4;
  uint4 held[kLoads];
  const auto load = [&](int at) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i, at += 4) {
      held[i] = at < owned ? *reinterpret_cast<const uint4*>(ranks + rank_index(threadIdx.x, at)) : uint4{};
    }
  };
  load(0);
  const auto for_each_candidate = [&](uint32_t least, const auto& visit) {
#pragma unroll 1
    for (int at = 0; at < owned; at += 4 * kLoads) {
      if (owned > 4 * kLoads) load(at);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const uint32_t keys[] = {held[i].x, held[i].y, held[i].z, held[i].w};
        if (max(max(keys[0], keys[1]), max(keys[2], keys[3])) < max(least, 1U)) continue;
#pragma unroll
        for (int j = 0; j < 4; ++j) visit(first + at + 4 * i + j, keys[j]);
      }
    }
  };
  keep_largest(candidates.ranked, UINT32_MAX, for_each_candidate,
               [&](int at, int candidate) { pages[begin + at] = candidate; });
  __syncthreads();
  write_log_weights(args, ranks, run, candidates.ranked, pages + begin, log_weights + begin);
  if (!measures || warp_index() >= group) return;
  const float unread = unread_mass(ranking, group, candidates, pages + begin);
  if (lane_index() == 0) args.choice.unread[list * group + warp_index()] = unread;
}

}  // namespace

size_t Attention::choose_bytes(const AttentionShape& shape, const OpLimits& limits) {
  Arena arena;
  const Ranking ranking(arena, shape, limits);
  return arena.bytes();
}

void Attention::choose_pages(const ChooseArgs& args) {
  const AttentionShape& shape = args.kv.shape;
  const bool ranked = shape.window == 0 && args.recall.ranked_pages > 0 && args.recall.dense < limits_.context;
  Arena arena(context_.workspace().data());
  Ranking ranking(arena, shape, limits_);
  for (; ranking.first_row < args.batch.generated_rows; ranking.first_row += Ranking::kRowsAtOnce) {
    const int rows = std::min(args.batch.generated_rows - ranking.first_row, Ranking::kRowsAtOnce);
    const dim3 every_page(ceil_div(ranking.pages, kThreads * kChunkPages), shape.kv_heads, rows);
    if (ranked && args.chunk_scores != nullptr) {
      context_.launch(rank_by_chunks, {every_page, kThreads}, args, ranking);
    } else if (ranked) {
      estimate_masses(context_, args, ranking, rows);
      context_.launch(rank_pages, {every_page, kThreads}, args, ranking);
    }
    context_.launch(write_lists, {dim3(shape.kv_heads, rows), kSelectThreads}, args, ranking);
  }
}

}  // namespace tidepool::cuda
