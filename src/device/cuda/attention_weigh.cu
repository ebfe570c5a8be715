#include "device/cuda/kv_codecs.cuh"
#include "device/cuda/ranking.cuh"

// Each head's mass on each page, from the index. Throughout, kSize is the number of bits in a code.
namespace tidepool::cuda {
namespace {

constexpr int kTileHeads = Ranking::kTileHeads;
constexpr int kWarps = Ranking::kWarps;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kChunksAhead = 3;  // that a warp has asked for
constexpr int kSharingRows = 12;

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

// A query in int8. Byte j of word 8 w + b of a quarter meets bit 8 j + b of that quarter's word w of signs.
template <int kSize>
using QueryQuarter = uint32_t[8 * ChunkSigns<kSize>::kWords];

// A warp's head of the block's tile, in one row.
template <int kSize>
struct Query {
  __device__ void load(const ChooseArgs& args, const Ranking& ranking, int row) {
    const AttentionShape& shape = args.kv.shape;
    const int kv_head = blockIdx.y / ranking.tiles;
    const int member = min(static_cast<int>(blockIdx.y) % ranking.tiles * kTileHeads + warp_index(), shape.group() - 1);
    const float* own = args.queries + (row * shape.heads + kv_head * shape.group() + member) * shape.head_size;
    const int code_bit = lane_index() * kOctet;
    magnitude = first_plane_weight(shape.index_bits) * args.key_magnitudes[row * shape.kv_heads + kv_head];
    if (code_bit < kSize) load_floats(own + code_bit % shape.head_size, values);
#pragma unroll
    for (float& value : values) value *= plane_share(code_bit / shape.head_size);
  }

  // `unit` is what one of the score adds to a logarithm, where a sign counts as 0 or 1. That they are not -1 and 1 adds
  // a constant to all of a head's scores, which its shares do not notice.
  __device__ void store(QueryQuarter<kSize> (&quarters)[4], float& unit) const {
    if constexpr (kSize == 64) quarters[lane_index() / 8][lane_index() % 8] = 0;  // its words are half empty
    sync_warp();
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
    if (lane_index() == 0) unit = largest / 127 * magnitude * (2 * kLog2E);
  }

  float values[kOctet] = {};
  float magnitude;
};

// A warp's chunks, which are dealt in turn to all warps of the tile. Lane i knows where its chunk i is.
template <int kSize>
class ChunkReader {
 public:
  __device__ ChunkReader(const KvLayer& kv, int sequence, int kv_head, int chunks)
      : kv_(kv),
        kv_head_(kv_head),
        chunks_(chunks),
        own_id_(chunk_id(kv, sequence, has(lane_index()) ? chunk(lane_index()) : 0)) {
    if (lane_index() < kChunksAhead - 1) prefetch();
  }

  __device__ static int chunk(int i) { return (i * gridDim.x + blockIdx.x) * kWarps + warp_index(); }
  __device__ bool has(int i) const { return chunk(i) < chunks_; }

  __device__ void load(int i, ChunkSigns<kSize>& signs) const {
    if (has(i)) signs.load(index_codes(kv_, shuffle(own_id_, i), kv_head_));
    if (lane_index() == i + kChunksAhead - 1) prefetch();
  }

 private:
  __device__ void prefetch() const {
    if (has(lane_index())) prefetch_run(index_codes(kv_, own_id_, kv_head_), kChunkTokens * kSize / 8);
  }

  const KvLayer& kv_;
  int kv_head_;
  int chunks_;
  int own_id_;
};

// A lane scores heads 2 (lane % 4) and the next, and ends up with one of them and one page.
__device__ int own_head() { return lane_index() % 4 * 2 + lane_index() / 4 % 2; }
__device__ int own_page() { return lane_index() / 8; }

__device__ float page_mass(const int (&scores)[2][kPageTokens / 2], float2 both_units) {
  const float units[] = {both_units.x, both_units.y};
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

// The bits of a nibble are masked where they are, as 1, 2, 4 or 8, which saves most shifts.
template <int kSize>
__device__ float weigh_page(const ChunkSigns<kSize>& signs, const QueryQuarter<kSize>& query, float2 units) {
  constexpr int kTokens = ChunkSigns<kSize>::kTokens;
  int scores[2][kTokens];  // times eight
#pragma unroll
  for (int i = 0; i < kTokens; i += 2) {
    int sums[4][4] = {};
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
  return page_mass(scores, {units.x / 8, units.y / 8});
}

// The same signs with a byte for each, for many queries.
template <int kSize>
struct SpreadSigns {
  static constexpr int kSteps = 4 * ChunkSigns<kSize>::kWords;
  static constexpr int kTokens = ChunkSigns<kSize>::kTokens;

  __device__ explicit SpreadSigns(const ChunkSigns<kSize>& signs) {
#pragma unroll
    for (int i = 0; i < kTokens / 2 * kSteps * 4; ++i) {
      const int pair = i / 4 / kSteps, step = i / 4 % kSteps;
      bytes[pair][step][i % 4] = signs.word(2 * pair + i % 2, step / 4) >> (step % 4 + i % 4 / 2 * 4) & 0x01010101U;
    }
  }

  __device__ float weigh_page(const QueryQuarter<kSize>& query, float2 units) const {
    int sums[kTokens / 2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int word = step / 4 * 8 + step % 4;
#pragma unroll
      for (int pair = 0; pair < kTokens / 2; ++pair) mma(sums[pair], bytes[pair][step], query[word], query[word + 4]);
    }
    int scores[2][kTokens];
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) scores[i % 2][i / 2] = sums[i / 4][i % 4];
    return page_mass(scores, units);
  }

  uint32_t bytes[kTokens / 2][kSteps][4];
};

// Where a block puts the masses of one row, counted from ranking.first_row.
struct Masses {
  __device__ Masses(const Ranking& ranking, int row) : ranking(ranking), tile(row * gridDim.y + blockIdx.y) {}

  __device__ float& of_page(int page) const {
    return ranking.page_masses[(tile * ranking.pages + page) * kTileHeads + own_head()];
  }
  // Each warp adds up its head's totals of all lanes.
  __device__ void sum_up(const float (&totals)[kTileHeads][kWarpSize]) const {
    const float mass = LogSum{totals[warp_index()][lane_index()], 1}.logarithm_over_warp();
    if (lane_index() == 0) ranking.block_masses[(tile * kTileHeads + warp_index()) * gridDim.x + blockIdx.x] = mass;
  }

  const Ranking& ranking;
  unsigned tile;
};

// Grid: (blocks, kv_heads * tiles, rows).
template <int kSize>
__global__ void __launch_bounds__(kThreads, 2)
    weigh_for_row(const __grid_constant__ ChooseArgs args, const __grid_constant__ Ranking ranking) {
  __shared__ __align__(16) QueryQuarter<kSize> queries[kTileHeads][4];
  __shared__ __align__(8) float head_units[kTileHeads];
  __shared__ float totals[kTileHeads][kWarpSize];
  let_next_kernel_start();
  const int row = ranking.first_row + blockIdx.z;
  const Recall::Candidates candidates = args.candidates(row);
  const int chunks = ceil_div(candidates.end, kChunkPages);
  if (blockIdx.x * kWarps >= chunks) return wait_for_earlier_kernels();
  const ChunkReader<kSize> reader(args.kv, locate_row(args.batch, row).sequence, blockIdx.y / ranking.tiles, chunks);
  wait_for_earlier_kernels();

  Query<kSize> own;
  own.load(args, ranking, row);
  ChunkSigns<kSize> next;
  reader.load(0, next);
  own.store(queries[warp_index()], head_units[warp_index()]);
  __syncthreads();

  QueryQuarter<kSize> query;
#pragma unroll
  for (int i = 0; i < sizeof(query) / sizeof(query[0]); ++i) query[i] = queries[lane_index() / 4][lane_index() % 4][i];
  const float2 units = reinterpret_cast<const float2*>(head_units)[lane_index() % 4];
  const Masses masses(ranking, blockIdx.z);
  LogSum total;
#pragma unroll 1
  for (int i = 0; reader.has(i); ++i) {
    const ChunkSigns<kSize> signs = next;
    reader.load(i + 1, next);
    const int page = reader.chunk(i) * kChunkPages + own_page();
    const float mass = masses.of_page(page) = weigh_page(signs, query, units);
    if (page >= candidates.begin && page < candidates.end) total.add(mass);
  }
  totals[own_head()][warp_index() * kChunkPages + own_page()] = total.logarithm();
  __syncthreads();
  masses.sum_up(totals);
}

// For `count` rows of one sequence, which share the reading and spreading of its signs.
template <int kSize>
__device__ void weigh_for_run(const ChooseArgs& args, const Ranking& ranking, int first, int count) {
  constexpr int kFours = sizeof(QueryQuarter<kSize>) / sizeof(uint4);
  __shared__ __align__(16) QueryQuarter<kSize> rounded[kWarps][4];
  __shared__ uint4 queries[kSharingRows][kFours][kWarpSize];
  __shared__ __align__(8) float head_units[kSharingRows][kTileHeads];
  __shared__ float totals[kSharingRows][kTileHeads][kWarpSize];
  __shared__ int ends[kSharingRows];
  const int first_row = ranking.first_row + first;
  const Recall::Candidates candidates = args.candidates(first_row + min(lane_index(), count - 1));
  const int begin = warp_max(static_cast<float>(candidates.begin));  // the same in all rows that have any
  const int chunks = ceil_div(static_cast<int>(warp_max(static_cast<float>(candidates.end))), kChunkPages);
  if (blockIdx.x * kWarps >= chunks) return wait_for_earlier_kernels();
  const ChunkReader<kSize> reader(args.kv, locate_row(args.batch, first_row).sequence, blockIdx.y / ranking.tiles,
                                  chunks);
  wait_for_earlier_kernels();

  ChunkSigns<kSize> next;
  reader.load(0, next);
  if (threadIdx.x < count) ends[threadIdx.x] = candidates.end;
  Query<kSize> own[kSharingRows];
#pragma unroll
  for (int r = 0; r < kSharingRows; ++r) own[r].load(args, ranking, first_row + min(r, count - 1));
#pragma unroll
  for (int r = 0; r < kSharingRows; ++r) {
    own[r].store(rounded[warp_index()], head_units[r][warp_index()]);
    totals[r][warp_index()][lane_index()] = kNoMass;
    sync_warp();
    const auto* fours = reinterpret_cast<const uint4*>(rounded[warp_index()]);
    if (lane_index() < 4 * kFours)
      queries[r][lane_index() % kFours][4 * warp_index() + lane_index() / kFours] = fours[lane_index()];
    sync_warp();
  }
  __syncthreads();

#pragma unroll 1
  for (int i = 0; reader.has(i); ++i) {
    const SpreadSigns<kSize> signs(next);
    reader.load(i + 1, next);
    const int page = reader.chunk(i) * kChunkPages + own_page();
#pragma unroll 2
    for (int r = 0; r < count; ++r) {
      __align__(16) QueryQuarter<kSize> query;
#pragma unroll
      for (int j = 0; j < kFours; ++j) reinterpret_cast<uint4*>(query)[j] = queries[r][j][lane_index()];
      const float mass = signs.weigh_page(query, reinterpret_cast<const float2*>(head_units[r])[lane_index() % 4]);
      Masses(ranking, first + r).of_page(page) = mass;
      float& stored = totals[r][own_head()][(warp_index() + own_head()) % kWarps * kChunkPages + own_page()];
      LogSum total{stored, 1};
      total.add(page >= begin && page < ends[r] ? mass : -INFINITY);
      stored = total.logarithm();
    }
  }
  __syncthreads();
  for (int r = 0; r < count; ++r) Masses(ranking, first + r).sum_up(totals[r]);
  __syncthreads();
}

// Grid: (blocks, kv_heads * tiles, groups of rows).
template <int kSize>
__global__ void __launch_bounds__(kThreads, 1)
    weigh_for_drafts(const __grid_constant__ ChooseArgs args, const __grid_constant__ Ranking ranking, int rows) {
  let_next_kernel_start();
  const int end = rows * (blockIdx.z + 1) / gridDim.z;
  for (int first = rows * blockIdx.z / gridDim.z, count = 0; first < end; first += count) {
    const Span& span = args.batch.spans[args.batch.rows[ranking.first_row + first].span];
    count = min(span.first_row + span.rows - ranking.first_row, end) - first;
    weigh_for_run<kSize>(args, ranking, first, count);
  }
}

}  // namespace

void weigh_pages(const Context& context, const ChooseArgs& args, Ranking& ranking, int rows) {
  const int tiles = args.kv.shape.kv_heads * ranking.tiles;
  with_head_size(args.kv.shape.code_bits(), [&](auto size) {
    if (args.batch.generated_rows > 2 * args.batch.generated_spans) {
      // Each block rounds all its rows' queries, so the fewest whole waves of them are best.
      const int groups = ceil_div(rows, kSharingRows);
      const int wave = std::max(context.sm_count() / (tiles * groups), 1);
      ranking.share_among(std::min(round_up(ranking.fewest_blocks(), wave), ranking.blocks));
      const dim3 blocks(ranking.blocks, tiles, groups);
      context.launch(weigh_for_drafts<size()>, {blocks, kThreads}, args, ranking, rows);
    } else {
      context.launch(weigh_for_row<size()>, {dim3(ranking.blocks, tiles, rows), kThreads}, args, ranking);
    }
  });
}

}  // namespace tidepool::cuda
