#include <algorithm>

#include "device/cuda/attention.cuh"
#include "device/cuda/keep_largest.cuh"
#include "device/cuda/kv_codecs.cuh"
#include "device/cuda/kv_pages.cuh"

// Three kernels: each head's mass on each candidate page, each page's rank, and the lists. Logarithms are to base 2.
// All three work on every page up to the last candidate, which keeps chunks aligned, and ignore the first pages.
namespace tidepool::cuda {
namespace {

constexpr int kTileHeads = 8;  // the columns of an mma
constexpr int kWarps = kTileHeads;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowBlocks = 256;  // that weigh one row's pages: about two for each multiprocessor of a large card
constexpr int kChunksAhead = 3;  // that a warp has asked for
constexpr int kRowsAtOnce = 16;

// Arrays for the lists of kRowsAtOnce rows. A group's heads are taken in tiles.
struct Ranking {
  Ranking(Carver& carver, const AttentionShape& shape, const OpLimits& limits)
      : tiles(ceil_div(shape.group(), kTileHeads)),
        pages(round_up(ceil_div(limits.context, kPageTokens), kChunkPages)),
        rank_stride(round_up(pages, 4 * kSelectThreads)) {
    // A warp keeps its chunks' ids in its lanes.
    const int shares = ceil_div(pages / kChunkPages, kWarps);
    blocks = std::clamp(kRowBlocks / (shape.kv_heads * tiles), ceil_div(shares, kWarpSize), shares);
    const size_t lists = std::min(limits.generated_rows, kRowsAtOnce) * shape.kv_heads;
    page_masses = carver.take<float>(lists * tiles * pages * kTileHeads);
    block_masses = carver.take<float>(lists * tiles * kTileHeads * blocks);
    ranks = carver.take<uint32_t>(lists * rank_stride);
  }

  int tiles;
  int pages;
  int rank_stride;
  int blocks;           // for one tile; its chunks are dealt to their warps in turn
  float* page_masses;   // [list][tile][pages][kTileHeads], as logarithms
  float* block_masses;  // [list][tile][kTileHeads][blocks]
  uint32_t* ranks;      // [list][rank_stride], ordered by rank_index()
  int first_row = 0;
};

// A selecting thread owns a run of candidates. Runs are interleaved four ranks at a time, so that loads coalesce.
__device__ int run_length(int candidates) { return round_up(ceil_div(candidates, kSelectThreads), 4); }
__device__ int rank_index(int thread, int i) { return (i / 4 * kSelectThreads + thread) * 4 + i % 4; }

// Ranks become unsigned keys. Other pages get zero, up to a multiple of four.
__device__ void store_rank(const Ranking& ranking, size_t list, Recall::Candidates candidates, int page, float rank) {
  if (page >= round_up(candidates.end, 4)) return;
  const int run = run_length(candidates.end);
  ranking.ranks[list * ranking.rank_stride + rank_index(page / run, page % run)] =
      page >= candidates.begin && page < candidates.end ? ordered_key(rank) : 0;
}

__device__ float stored_rank(const uint32_t* ranks, int run, int page) {
  return number_of(ranks[rank_index(page / run, page % run)]);
}

__device__ float luck_of(const ChooseArgs& args, int kv_head, int page) {
  return -logf(page_luck_uniform(args.layer, kv_head, page));
}

constexpr float kNoMass = -1e30F;

// A sum of numbers that are given as logarithms.
struct LogSum {
  float peak = kNoMass;
  float sum = 0;

  __device__ void add(float logarithm) {
    const float ratio = fast_exp2(-fabsf(logarithm - peak));
    sum = logarithm > peak ? sum * ratio + 1 : sum + ratio;
    peak = fmaxf(peak, logarithm);
  }
  __device__ float logarithm() const { return fmaxf(peak + __log2f(sum), kNoMass); }
  __device__ float logarithm_over_warp() const {
    const float top = warp_max(peak);
    return LogSum{top, warp_sum(sum * fast_exp2(peak - top))}.logarithm();
  }
};

// With g = lane / 4, a lane holds quarter lane % 4 of the codes of page g / 2, for every second token from g % 2.
// All of a page's scores for one head then end up in two lanes.
template <int kSize>
struct ChunkSigns {
  static constexpr int kWords = ceil_div(kSize / 4, 32);
  static constexpr int kTokens = kPageTokens / 2;
  using Quarter = std::conditional_t<kSize == 256, uint64_t, std::conditional_t<kSize == 128, uint32_t, uint16_t>>;

  __device__ void load(const uint8_t* codes) {
    const auto* own = reinterpret_cast<const Quarter*>(codes) + lane_index() / 8 * kPageTokens * 4 + lane_index() % 8;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) quarters[i] = own[8 * i];
  }
  __device__ uint32_t word(int token, int w) const {
    return static_cast<uint32_t>(uint64_t{quarters[token]} >> 32 * w);
  }

  Quarter quarters[kTokens];
};

// One warp rounds a query to int8, and returns the step. Byte j of word 8 w + b of a quarter meets bit 8 j + b of that
// quarter's word w of signs.
template <int kSize>
__device__ float round_query(const float (&values)[kOctet], uint32_t (&quarters)[4][8 * ChunkSigns<kSize>::kWords]) {
  const int dimension = lane_index() * kOctet;
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  largest = warp_max(largest);
  const float inverse = largest > 0 ? 127 / largest : 0;
  if (dimension < kSize) {
    const int bit = dimension % (kSize / 4);
    auto* bytes = reinterpret_cast<int8_t*>(quarters[dimension / (kSize / 4)]) + bit / 32 * 32 + bit % 32 / 8;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) bytes[4 * i] = static_cast<int8_t>(__float2int_rn(values[i] * inverse));
  }
  return largest / 127;
}

// The log mass of the lane's page for head 2 (lane % 4) + g % 2. A sign counts as 0 or 2, not as -1 or 1: that adds a
// constant to all of a head's scores, which its shares do not notice.
template <int kSize>
__device__ float weigh_page(const ChunkSigns<kSize>& signs, const uint32_t (&query)[8 * ChunkSigns<kSize>::kWords],
                            const float (&units)[2]) {
  constexpr int kTokens = ChunkSigns<kSize>::kTokens;
  int scores[2][kTokens];  // times four
#pragma unroll
  for (int i = 0; i < kTokens; i += 2) {
    int sums[4][4] = {};  // the bits of a nibble are masked where they are, as 1, 2, 4 or 8, which saves most shifts
#pragma unroll
    for (int step = 0; step < 4 * ChunkSigns<kSize>::kWords; ++step) {
      const int w = step / 4, bit = step % 4;
      const auto bytes = [&](int token, int shift) { return signs.word(token, w) >> shift & 0x01010101U << bit; };
      mma(sums[bit], {bytes(i, 0), bytes(i + 1, 0), bytes(i, 4), bytes(i + 1, 4)}, query[8 * w + bit],
          query[8 * w + bit + 4]);
    }
#pragma unroll
    for (int c = 0; c < 4; ++c)
      scores[c % 2][i + c / 2] = 2 * (2 * (2 * sums[0][c] + sums[1][c]) + sums[2][c]) + sums[3][c];
  }
  float tops[2];
  float sums[2] = {};
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    int peak = scores[head][0];
#pragma unroll
    for (const int score : scores[head]) peak = max(peak, score);
    tops[head] = max(peak, shuffle_xor(peak, 4)) * units[head];
#pragma unroll
    for (const int score : scores[head]) sums[head] += fast_exp2(score * units[head] - tops[head]);
  }
  const bool odd = (lane_index() & 4) != 0;
  return (odd ? tops[1] : tops[0]) + __log2f((odd ? sums[1] : sums[0]) + shuffle_xor(odd ? sums[0] : sums[1], 4));
}

// Grid: (blocks, kv_heads * tiles, rows). Here and above, kSize is the number of bits in a code.
template <int kSize>
__global__ void __launch_bounds__(kThreads, 2) weigh_pages(const ChooseArgs args, const Ranking ranking) {
  constexpr int kQueryWords = 8 * ChunkSigns<kSize>::kWords;
  constexpr int kChunkCodes = kChunkTokens * kSize / 8;
  __shared__ __align__(16) uint32_t queries[kTileHeads][4][kQueryWords];
  __shared__ float head_units[kTileHeads];
  __shared__ float lane_masses[kTileHeads][kWarps * kChunkPages];
  let_next_kernel_start();
  const AttentionShape& shape = args.kv.shape;
  const int row = ranking.first_row + blockIdx.z;
  const int kv_head = blockIdx.y / ranking.tiles;
  const RowPlace place = locate_row(args.batch, row);
  const Recall::Candidates candidates = args.candidates(row);
  const int chunks = ceil_div(candidates.end, kChunkPages);
  if (blockIdx.x * kWarps >= chunks) return wait_for_earlier_kernels();

  // Lane i finds the warp's chunk i.
  const int first_chunk = blockIdx.x * kWarps + warp_index();
  const int stride = gridDim.x * kWarps;
  const bool has_chunk = first_chunk + lane_index() * stride < chunks;
  const int own_id = chunk_id(args.kv, place.sequence, has_chunk ? first_chunk + lane_index() * stride : 0);
  const uint8_t* own_codes = index_codes(args.kv, own_id, kv_head);
  const auto codes = [&](int i) { return index_codes(args.kv, shuffle(own_id, i), kv_head); };
  if (has_chunk && lane_index() < kChunksAhead - 1) prefetch_run(own_codes, kChunkCodes);
  const int member = min(static_cast<int>(blockIdx.y) % ranking.tiles * kTileHeads + warp_index(), shape.group() - 1);
  const float* own_query = args.queries + (row * shape.heads + kv_head * shape.group() + member) * shape.head_size;
  const int code_bit = lane_index() * kOctet;
  if constexpr (kSize == 64) queries[warp_index()][lane_index() / 8][lane_index() % 8] = 0;  // its words are half empty
  sync_warp();
  wait_for_earlier_kernels();

  const float magnitude = first_plane_weight(shape.index_bits) * args.key_magnitudes[row * shape.kv_heads + kv_head];
  float values[kOctet] = {};
  if (code_bit < kSize) load_floats(own_query + code_bit % shape.head_size, values);
#pragma unroll
  for (float& value : values) value *= plane_share(code_bit / shape.head_size);
  ChunkSigns<kSize> next;
  next.load(codes(0));
  if (has_chunk && lane_index() == kChunksAhead - 1) prefetch_run(own_codes, kChunkCodes);
  const float step = round_query<kSize>(values, queries[warp_index()]);
  if (lane_index() == 0) head_units[warp_index()] = step * magnitude * (kLog2E / 4);
  __syncthreads();

  const int g = lane_index() / 4, t = lane_index() % 4;
  uint32_t query[kQueryWords];
#pragma unroll
  for (int i = 0; i < kQueryWords; ++i) query[i] = queries[g][t][i];
  const float units[2] = {head_units[2 * t], head_units[2 * t + 1]};
  const int head = 2 * t + g % 2;
  const size_t tile = blockIdx.z * gridDim.y + blockIdx.y;
  float* out = ranking.page_masses + tile * ranking.pages * kTileHeads + head;
  LogSum total;
#pragma unroll 1
  for (int i = 0, chunk = first_chunk; chunk < chunks; ++i, chunk += stride) {
    const ChunkSigns<kSize> signs = next;
    if (chunk + stride < chunks) next.load(codes(i + 1));
    if (has_chunk && lane_index() == i + kChunksAhead) prefetch_run(own_codes, kChunkCodes);
    const float mass = weigh_page(signs, query, units);
    const int page = chunk * kChunkPages + g / 2;
    out[page * kTileHeads] = mass;
    if (page >= candidates.begin && page < candidates.end) total.add(mass);
  }
  lane_masses[head][warp_index() * kChunkPages + g / 2] = total.logarithm();
  __syncthreads();
  const float mass = LogSum{lane_masses[warp_index()][lane_index()], 1}.logarithm_over_warp();
  if (lane_index() == 0) ranking.block_masses[(tile * kTileHeads + warp_index()) * gridDim.x + blockIdx.x] = mass;
}

// Grid: (pages / kThreads, kv_heads, rows).
__global__ void __launch_bounds__(kThreads) rank_pages(const ChooseArgs args, const Ranking ranking) {
  constexpr int kLoads = 4;
  __shared__ __align__(16) float totals[kMaxGroup];
  let_next_kernel_start();
  const auto [begin, end] = args.candidates(ranking.first_row + blockIdx.z);
  if (blockIdx.x * kThreads >= end) return wait_for_earlier_kernels();
  const int candidate = blockIdx.x * kThreads + threadIdx.x;
  const size_t list = blockIdx.z * gridDim.y + blockIdx.y;
  const int blocks = min(ceil_div(end, kWarps * kChunkPages), ranking.blocks);
  const int group = args.kv.shape.group();
  const float luck = args.recall.spread * kLog2E * luck_of(args, blockIdx.y, candidate);
  wait_for_earlier_kernels();

  LogSum share;
  for (int first_head = 0; first_head < group; first_head += kTileHeads) {
    const size_t tile = list * ranking.tiles + first_head / kTileHeads;
    float masses[kTileHeads];
    load_floats(ranking.page_masses + (tile * ranking.pages + min(candidate, end - 1)) * kTileHeads, masses);
    const float* block_masses = ranking.block_masses + (tile * kTileHeads + warp_index()) * ranking.blocks;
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
    for (int h = 0; h < kTileHeads; ++h)
      share.add(first_head + h < group ? masses[h] - totals[first_head + h] : -INFINITY);
  }
  store_rank(ranking, list, {begin, end}, candidate, share.logarithm() + luck);
}

// The same grid. It stands in for both kernels above where chunks have scores.
__global__ void __launch_bounds__(kThreads) rank_by_chunks(const ChooseArgs args, const Ranking ranking) {
  let_next_kernel_start();
  const int row = ranking.first_row + blockIdx.z;
  const Recall::Candidates candidates = args.candidates(row);
  const float* scores = args.chunk_scores + locate_row(args.batch, row).sequence * args.kv.chunks_per_sequence;
  const int page = blockIdx.x * kThreads + threadIdx.x;
  wait_for_earlier_kernels();
  const float score = page < candidates.end ? scores[page / kChunkPages] : 0;
  store_rank(ranking, blockIdx.z * gridDim.y + blockIdx.y, candidates, page, score);
}

// By a block, for the ranked part of its list.
__device__ void write_boosts(const ChooseArgs& args, const uint32_t* ranks, int run, const int32_t* pages,
                             float* boosts) {
  __shared__ float lowest[kSelectThreads / kWarpSize];
  float own = INFINITY;
  for (int i = threadIdx.x; i < args.recall.ranked_pages; i += kSelectThreads)
    own = fminf(own, stored_rank(ranks, run, pages[i]));
  own = -warp_max(-own);
  if (lane_index() == 0) lowest[warp_index()] = own;
  __syncthreads();
  const float bar = -warp_max(-lowest[lane_index()]);
  for (int i = threadIdx.x; i < args.recall.ranked_pages; i += kSelectThreads)
    boosts[i] =
        args.recall.boost(luck_of(args, blockIdx.x, pages[i]), (stored_rank(ranks, run, pages[i]) - bar) / kLog2E);
}

// Grid: (kv_heads, rows). A list is some older pages, then a run up to the row's own.
__global__ void __launch_bounds__(kSelectThreads) write_lists(const ChooseArgs args, const Ranking ranking) {
  let_next_kernel_start();
  const int row = ranking.first_row + blockIdx.y;
  const RowPlace place = locate_row(args.batch, row);
  const Recall::Candidates candidates = args.candidates(row);
  const int begin = candidates.begin, end = candidates.end;
  const int older = candidates.empty() ? 0 : begin + args.recall.ranked_pages;
  const int run_first = candidates.empty() ? args.kv.shape.first_visible(place.position) / kPageTokens : end;
  const int run_pages = place.stored / kPageTokens + 1 - run_first;
  const int list = row * gridDim.x + blockIdx.x;
  int32_t* pages = args.choice.pages + static_cast<size_t>(list) * args.choice.capacity;
  float* boosts = args.choice.boosts + static_cast<size_t>(list) * args.choice.capacity;
  wait_for_earlier_kernels();

  if (threadIdx.x == 0) args.choice.counts[list] = older + run_pages;
  for (int i = threadIdx.x; i < begin; i += kSelectThreads) pages[i] = i, boosts[i] = 0;
  for (int i = threadIdx.x; i < run_pages; i += kSelectThreads) pages[older + i] = run_first + i, boosts[older + i] = 0;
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
  keep_largest(args.recall.ranked_pages, UINT32_MAX, for_each_candidate,
               [&](int at, int candidate) { pages[begin + at] = candidate; });
  __syncthreads();
  write_boosts(args, ranks, run, pages + begin, boosts + begin);
}

}  // namespace

size_t Attention::choose_bytes(const AttentionShape& shape, const OpLimits& limits) {
  Carver carver;
  const Ranking ranking(carver, shape, limits);
  return carver.bytes();
}

void Attention::choose_pages(const ChooseArgs& args) {
  const AttentionShape& shape = args.kv.shape;
  const bool ranked = shape.window == 0 && args.recall.ranked_pages > 0 && args.recall.dense < limits_.context;
  Carver carver(context_.workspace().data());
  Ranking ranking(carver, shape, limits_);
  for (; ranking.first_row < args.batch.generated_rows; ranking.first_row += kRowsAtOnce) {
    const int rows = std::min(args.batch.generated_rows - ranking.first_row, kRowsAtOnce);
    const dim3 every_page(ceil_div(ranking.pages, kThreads), shape.kv_heads, rows);
    if (ranked && args.chunk_scores != nullptr) {
      context_.launch(rank_by_chunks, {every_page, kThreads}, args, ranking);
    } else if (ranked) {
      with_head_size(shape.code_bits(), [&](auto size) {
        context_.launch(weigh_pages<size()>, {dim3(ranking.blocks, shape.kv_heads * ranking.tiles, rows), kThreads},
                        args, ranking);
      });
      context_.launch(rank_pages, {every_page, kThreads}, args, ranking);
    }
    context_.launch(write_lists, {dim3(shape.kv_heads, rows), kSelectThreads}, args, ranking);
  }
}

}  // namespace tidepool::cuda
