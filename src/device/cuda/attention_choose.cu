#include <algorithm>

#include "device/cuda/attention.cuh"
#include "device/cuda/keep_largest.cuh"
#include "device/cuda/kv_codecs.cuh"
#include "device/cuda/kv_pages.cuh"

// Three kernels: each head's mass on each candidate page, each page's rank, and the lists. Logarithms are to base 2.
namespace tidepool::cuda {
namespace {

constexpr int kTileHeads = 8;  // the columns of an mma
constexpr int kWarps = kTileHeads;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpChunks = 4;
constexpr int kBlockPages = kWarps * kWarpChunks * kChunkPages;
constexpr int kRowsAtOnce = 16;

// Arrays for the lists of kRowsAtOnce rows. A group's heads are taken in tiles.
struct Ranking {
  Ranking(Carver& carver, const AttentionShape& shape, const OpLimits& limits)
      : tiles(ceil_div(shape.group(), kTileHeads)),
        blocks(ceil_div(limits.context, kBlockPages * kPageTokens)),
        rank_stride(round_up(blocks * kBlockPages, 4 * kSelectThreads)) {
    const size_t lists = std::min(limits.generated_rows, kRowsAtOnce) * shape.kv_heads;
    page_masses = carver.take<float>(lists * tiles * blocks * kBlockPages * kTileHeads);
    block_masses = carver.take<float>(lists * tiles * kTileHeads * blocks);
    ranks = carver.take<uint32_t>(lists * rank_stride);
  }

  int tiles;
  int blocks;
  int rank_stride;
  float* page_masses;   // [list][tile][candidate][kTileHeads], as logarithms
  float* block_masses;  // [list][tile][kTileHeads][block]
  uint32_t* ranks;      // [list][rank_stride], ordered by rank_index()
  int first_row = 0;
};

// Pages between the first chunk and the recent ones, or 0 if the row takes everything that it can see.
__device__ int count_candidates(const ChooseArgs& args, int position) {
  const int candidates = position / kPageTokens + 1 - args.recall.recent_pages - kChunkPages;
  const bool partial = args.kv.shape.window == 0 && position >= args.recall.dense;
  return partial && candidates > args.recall.ranked_pages ? candidates : 0;
}

// A selecting thread owns a run of candidates. Runs are interleaved four ranks at a time, so that loads coalesce.
__device__ int run_length(int candidates) { return round_up(ceil_div(candidates, kSelectThreads), 4); }
__device__ int rank_index(int thread, int i) { return (i / 4 * kSelectThreads + thread) * 4 + i % 4; }

// Over values[0, count), by a whole warp.
__device__ float log_sum_exp(const float* values, int count, int stride) {
  float peak = -INFINITY;
#pragma unroll 4
  for (int i = lane_index(); i < count; i += kWarpSize) peak = fmaxf(peak, values[i * stride]);
  peak = warp_max(peak);
  float sum = 0;
  for (int i = lane_index(); i < count; i += kWarpSize) sum += fast_exp2(values[i * stride] - peak);
  return peak + __log2f(warp_sum(sum));
}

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
__device__ float round_query(const float* query, uint32_t (&quarters)[4][8 * ChunkSigns<kSize>::kWords]) {
  const int dimension = lane_index() * kOctet;
  float values[kOctet] = {};
  if (dimension < kSize) load_floats(query + dimension, values);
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

// The log masses of the lane's page for its two heads. A sign counts as 0 or 2, not as -1 or 1: that adds a constant
// to all of a head's scores, which its shares do not notice.
template <int kSize>
__device__ float2 weigh_page(const ChunkSigns<kSize>& signs, const uint32_t (&query)[8 * ChunkSigns<kSize>::kWords],
                             const float (&units)[2]) {
  constexpr int kTokens = ChunkSigns<kSize>::kTokens;
  int scores[2][kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; i += 2) {
    int sums[2][4] = {};  // odd bits are masked where they are, as twos, which saves half of the shifts
#pragma unroll
    for (int step = 0; step < 4 * ChunkSigns<kSize>::kWords; ++step) {
      const int w = step / 4, bit = step % 4, odd = bit % 2;
      const auto bytes = [&](int token, int b) { return signs.word(token, w) >> (b - odd) & 0x01010101U << odd; };
      mma(sums[odd], {bytes(i, bit), bytes(i + 1, bit), bytes(i, bit + 4), bytes(i + 1, bit + 4)}, query[8 * w + bit],
          query[8 * w + bit + 4]);
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) scores[c % 2][i + c / 2] = 2 * sums[0][c] + sums[1][c];
  }
  const auto log_mass = [&](int head) {
    int peak = scores[head][0];
#pragma unroll
    for (const int score : scores[head]) peak = max(peak, score);
    const float top = max(peak, shuffle_xor(peak, 4)) * units[head];
    float sum = 0;
#pragma unroll
    for (const int score : scores[head]) sum += fast_exp2(score * units[head] - top);
    return top + __log2f(sum + shuffle_xor(sum, 4));
  };
  return {log_mass(0), log_mass(1)};
}

// Grid: (blocks, kv_heads * tiles, rows).
template <int kSize>
__global__ void __launch_bounds__(kThreads, 4) weigh_pages(const ChooseArgs args, const Ranking ranking) {
  constexpr int kQueryWords = 8 * ChunkSigns<kSize>::kWords;
  __shared__ __align__(16) uint32_t queries[kTileHeads][4][kQueryWords];
  __shared__ float head_units[kTileHeads];
  __shared__ __align__(8) float masses[kBlockPages][kTileHeads];
  let_next_kernel_start();
  const AttentionShape& shape = args.kv.shape;
  const int row = ranking.first_row + blockIdx.z;
  const int kv_head = blockIdx.y / ranking.tiles;
  const RowPlace place = locate_row(args.batch, row);
  const int pages =
      min(count_candidates(args, place.position) - static_cast<int>(blockIdx.x) * kBlockPages, kBlockPages);
  if (pages <= 0) return wait_for_earlier_kernels();

  // Warps beyond the last candidate repeat its chunk.
  const int own_chunk = min(lane_index() % kWarpChunks * kWarps + warp_index(), (pages - 1) / kChunkPages);
  const int own_id = chunk_id(args.kv, place.sequence, 1 + blockIdx.x * (kBlockPages / kChunkPages) + own_chunk);
  const auto codes = [&](int i) { return index_codes(args.kv, shuffle(own_id, i), kv_head); };
#pragma unroll
  for (int i = 0; i < kWarpChunks; ++i)
    prefetch_to_l2(codes(i) + lane_index() * (kChunkTokens * kSize / 8 / kWarpSize));
  for (uint32_t& word : queries[warp_index()][lane_index() % 4]) word = 0;
  sync_warp();
  wait_for_earlier_kernels();

  ChunkSigns<kSize> signs;
  signs.load(codes(0));
  const int member = min(static_cast<int>(blockIdx.y) % ranking.tiles * kTileHeads + warp_index(), shape.group() - 1);
  const float magnitude = args.key_magnitudes[row * shape.kv_heads + kv_head];
  const float* own_query = args.queries + (row * shape.heads + kv_head * shape.group() + member) * kSize;
  const float step = round_query<kSize>(own_query, queries[warp_index()]);
  if (lane_index() == 0) head_units[warp_index()] = step * magnitude * kLog2E;
  __syncthreads();

  const int g = lane_index() / 4, t = lane_index() % 4;
  uint32_t query[kQueryWords];
#pragma unroll
  for (int i = 0; i < kQueryWords; ++i) query[i] = queries[g][t][i];
  const float units[2] = {head_units[2 * t], head_units[2 * t + 1]};
  const size_t tile = blockIdx.z * gridDim.y + blockIdx.y;
  float* out = ranking.page_masses + (tile * ranking.blocks + blockIdx.x) * kBlockPages * kTileHeads;
#pragma unroll 1
  for (int i = 0; i < kWarpChunks; ++i) {
    const float2 mass = weigh_page(signs, query, units);
    if (i + 1 < kWarpChunks) signs.load(codes(i + 1));
    const int page = (i * kWarps + warp_index()) * kChunkPages + g / 2;
    if (g % 2 == 0) {
      reinterpret_cast<float2*>(masses[page])[t] = mass;
      reinterpret_cast<float2*>(out + page * kTileHeads)[t] = mass;
    }
  }
  __syncthreads();
  const float total = log_sum_exp(&masses[0][warp_index()], pages, kTileHeads);
  if (lane_index() == 0) ranking.block_masses[(tile * kTileHeads + warp_index()) * ranking.blocks + blockIdx.x] = total;
}

// Grid: (candidates / kThreads, kv_heads, rows).
__global__ void __launch_bounds__(kThreads) rank_pages(const ChooseArgs args, const Ranking ranking) {
  __shared__ float totals[kMaxGroup];
  let_next_kernel_start();
  const int candidates = count_candidates(args, args.batch.rows[ranking.first_row + blockIdx.z].position);
  wait_for_earlier_kernels();
  if (blockIdx.x * kThreads >= candidates) return;
  const int candidate = min(blockIdx.x * kThreads + threadIdx.x, candidates - 1);
  const size_t list = blockIdx.z * gridDim.y + blockIdx.y;

  float masses[kMaxGroup / kTileHeads][kTileHeads] = {};
#pragma unroll
  for (int i = 0; i < kMaxGroup / kTileHeads; ++i) {
    if (i == ranking.tiles) break;
    const size_t tile = list * ranking.tiles + i;
    load_floats(ranking.page_masses + (tile * ranking.blocks * kBlockPages + candidate) * kTileHeads, masses[i]);
    const float total = log_sum_exp(ranking.block_masses + (tile * kTileHeads + warp_index()) * ranking.blocks,
                                    ceil_div(candidates, kBlockPages), 1);
    if (lane_index() == 0) totals[i * kTileHeads + warp_index()] = total;
  }
  __syncthreads();

  float shares[kMaxGroup];
  float peak = -INFINITY;
#pragma unroll
  for (int h = 0; h < kMaxGroup; ++h) {
    shares[h] = h < args.kv.shape.group() ? masses[h / kTileHeads][h % kTileHeads] - totals[h] : -INFINITY;
    peak = fmaxf(peak, shares[h]);
  }
  float sum = 0;
#pragma unroll
  for (const float share : shares) sum += fast_exp2(share - peak);
  const uint32_t bits = __float_as_uint(fmaxf(peak + __log2f(sum), -INFINITY));  // a NaN ranks last
  const int run = run_length(candidates);
  ranking.ranks[list * ranking.rank_stride + rank_index(candidate / run, candidate % run)] =
      (bits & 0x80000000) != 0 ? ~bits : bits | 0x80000000;
}

// Grid: (kv_heads, rows). A list is some older pages, then a run up to the row's own.
__global__ void __launch_bounds__(kSelectThreads) write_lists(const ChooseArgs args, const Ranking ranking) {
  let_next_kernel_start();
  const int row = ranking.first_row + blockIdx.y;
  const RowPlace place = locate_row(args.batch, row);
  const int candidates = count_candidates(args, place.position);
  const int older = candidates > 0 ? kChunkPages + args.recall.ranked_pages : 0;
  const int run_first =
      candidates > 0 ? kChunkPages + candidates : args.kv.shape.first_visible(place.position) / kPageTokens;
  const int run_pages = place.stored / kPageTokens + 1 - run_first;
  const int list = row * gridDim.x + blockIdx.x;
  int32_t* pages = args.choice.pages + static_cast<size_t>(list) * args.choice.capacity;
  wait_for_earlier_kernels();

  if (threadIdx.x == 0) args.choice.counts[list] = older + run_pages;
  if (threadIdx.x < min(older, kChunkPages)) pages[threadIdx.x] = threadIdx.x;
  for (int i = threadIdx.x; i < run_pages; i += kSelectThreads) pages[older + i] = run_first + i;
  if (older <= kChunkPages) return;

  const uint32_t* ranks =
      ranking.ranks + static_cast<size_t>(blockIdx.y * gridDim.x + blockIdx.x) * ranking.rank_stride;
  const int run = run_length(candidates);
  const int first = threadIdx.x * run;
  const int owned = min(run, candidates - first);
  const auto for_each_candidate = [&](const auto& visit) {
#pragma unroll 4
    for (int i = 0; i < owned; i += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(ranks + rank_index(threadIdx.x, i));
      visit(first + i, four.x);
      if (i + 1 < owned) visit(first + i + 1, four.y);
      if (i + 2 < owned) visit(first + i + 2, four.z);
      if (i + 3 < owned) visit(first + i + 3, four.w);
    }
  };
  keep_largest(args.recall.ranked_pages, UINT32_MAX, for_each_candidate,
               [&](int at, int candidate) { pages[kChunkPages + at] = kChunkPages + candidate; });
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
    if (ranked) {
      with_head_size(shape.head_size, [&](auto size) {
        context_.launch(weigh_pages<size()>, {dim3(ranking.blocks, shape.kv_heads * ranking.tiles, rows), kThreads},
                        args, ranking);
      });
      const int blocks = ceil_div(ranking.blocks * kBlockPages, kThreads);
      context_.launch(rank_pages, {dim3(blocks, shape.kv_heads, rows), kThreads}, args, ranking);
    }
    context_.launch(write_lists, {dim3(shape.kv_heads, rows), kSelectThreads}, args, ranking);
  }
}

}  // namespace tidepool::cuda
