#include "device/cuda/attention/kv_codecs.cuh"
#include "device/cuda/recall/ranking.cuh"

// Each head's mass on each page, from the index. Throughout, kSize is the number of bits in a code.
namespace tidepool::cuda {
namespace {

constexpr int kTileHeads = Ranking::kTileHeads;
constexpr int kWarps = Ranking::kWarps;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kChunksAhead = 3;  // that a warp has asked for
constexpr int kTileLines = 16;   // the rows of an mma; a line is one head of one row
constexpr int kDraftLines = 9 * kTileLines;

// With g = lane / 4, a lane holds quarter lane % 4 of the codes of page g / 2, for every second token from g % 2.
// All of a page's scores for one head then end up in two lanes. It holds that quarter of the centre's code g % 4 too.
template <int kSize>
struct ChunkSigns {
  static constexpr int kWords = ceil_div(kSize / 4, 32);
  static constexpr int kTokens = kPageTokens / 2;
  static constexpr int kCentre = kTokens;
  struct alignas(kSize / 32) Quarter {
    std::conditional_t<kSize == 64, uint16_t, uint32_t> words[kWords];
  };

  __device__ void load(const uint8_t* index) {
    const auto* all = reinterpret_cast<const Quarter*>(index);
    const Quarter* own = all + lane_index() / 8 * kPageTokens * 4 + lane_index() % 8;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) quarters[i] = own[8 * i];
    quarters[kCentre] = all[4 * kChunkTokens + lane_index() % (4 * kCentreCodes)];
  }
  __device__ uint32_t word(int token, int w) const { return quarters[token].words[w]; }

  Quarter quarters[kTokens + 1];
};

// The scales of one page's codes and of the centre's, as bytes.
struct PageScales {
  __device__ PageScales(const uint4* all, int page) : tokens(all[page]), centre(all[kChunkPages].x) {}

  // `token` is a constant.
  __device__ float of_token(int token, int further = 0) const {
    const uint32_t words[] = {tokens.x, tokens.y, tokens.z, tokens.w};
    return of_byte(words[token / 4], token % 4 + further);
  }
  __device__ float of_centre(int code) const { return of_byte(centre, code); }
  __device__ static float of_byte(uint32_t word, int byte) { return index_scale(__byte_perm(word, 0, 0x4440 + byte)); }

  uint4 tokens;
  uint32_t centre;
};

// A query in int8. Byte j of word 8 w + b of a quarter meets bit 8 j + b of that quarter's word w of signs.
template <int kSize>
using QueryQuarter = uint32_t[8 * ChunkSigns<kSize>::kWords];

// Products take a sign as 0 or 2, so they start from minus the sum of the query's steps.
struct alignas(8) Rounding {
  float unit;  // what one step adds to a logarithm, at a scale of one
  int start;
};

// One line's query, in a warp. The lane holds the values that meet an octet of bits in each 256.
template <int kSize>
struct Query {
  static constexpr int kOctets = ceil_div(kSize, kWarpValues);

  __device__ void load(const ChooseArgs& args, int row, int kv_head, int member) {
    const AttentionShape& shape = args.kv.shape;
    const float* own = args.queries + (row * shape.heads + kv_head * shape.group() + member) * shape.head_size;
#pragma unroll
    for (int i = 0, code_bit = lane_index() * kOctet; i < kOctets; ++i, code_bit += kWarpValues) {
      if (code_bit < kSize) load_floats(own + code_bit % shape.head_size, values[i]);
#pragma unroll
      for (float& value : values[i]) value *= plane_share(code_bit / shape.head_size);
    }
  }

  __device__ Rounding store(QueryQuarter<kSize> (&quarters)[4]) const {
    if constexpr (kSize == 64) quarters[lane_index() / 8][lane_index() % 8] = 0;  // its words are half empty
    sync_warp();
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kOctets * kOctet; ++i) largest = fmaxf(largest, fabsf(values[i / kOctet][i % kOctet]));
    largest = warp_max(largest);
    const float inverse = largest > 0 ? 127 / largest : 0;
    int total = 0;
#pragma unroll
    for (int i = 0, code_bit = lane_index() * kOctet; i < kOctets && code_bit < kSize; ++i, code_bit += kWarpValues) {
      const int bit = code_bit % (kSize / 4);
      auto* bytes = reinterpret_cast<int8_t*>(quarters[code_bit / (kSize / 4)]) + bit / 32 * 32 + bit % 32 / 8;
#pragma unroll
      for (int j = 0; j < kOctet; ++j)
        total += bytes[4 * j] = static_cast<int8_t>(__float2int_rn(values[i][j] * inverse));
    }
    return {largest / 127 * kLog2E, -warp_sum(total)};
  }

  float values[kOctets][kOctet] = {};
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
    if (has(i)) signs.load(index(shuffle(own_id_, i)));
    if (lane_index() == i + kChunksAhead - 1) prefetch();
  }
  __device__ const uint4* scales(int i) const {
    return reinterpret_cast<const uint4*>(index(shuffle(own_id_, i)) + HeadIndex{kSize}.scales_offset());
  }

 private:
  __device__ const uint8_t* index(int id) const {
    return kv_.index + (static_cast<size_t>(id) * kv_.shape.kv_heads + kv_head_) * HeadIndex{kSize}.bytes();
  }
  __device__ void prefetch() const {
    if (has(lane_index())) prefetch_run(index(own_id_), HeadIndex{kSize}.bytes());
  }

  const KvLayer& kv_;
  int kv_head_;
  int chunks_;
  int own_id_;
};

// A lane scores heads 2 (lane % 4) and the next, and ends up with one of them and one page.
__device__ int own_head() { return lane_index() % 4 * 2 + lane_index() / 4 % 2; }
__device__ int own_page() { return lane_index() / 8; }

// From what the two lanes of a page hold for both heads, the sum for each lane's own.
__device__ float sum_for_own_head(const float (&parts)[2]) {
  const bool odd = (lane_index() & 4) != 0;
  return (odd ? parts[1] : parts[0]) + shuffle_xor(odd ? parts[0] : parts[1], 4);
}

// Four times the products of two codes with both heads, as [code][head]. The bits of a nibble are masked where they
// are, as 1, 2, 4 or 8, which saves most shifts.
template <int kSize>
__device__ void score_codes(const ChunkSigns<kSize>& signs, int first, int second, const QueryQuarter<kSize>& query,
                            const Rounding (&heads)[2], int (&scores)[4]) {
  int sums[4][4] = {};
#pragma unroll
  for (int c = 0; c < 4; ++c) sums[3][c] = 4 * heads[c % 2].start;
#pragma unroll
  for (int step = 0; step < 4 * ChunkSigns<kSize>::kWords; ++step) {
    const int w = step / 4, bit = step % 4;
    const auto bytes = [&](int token, int shift) { return signs.word(token, w) >> shift & 0x01010101U << bit; };
    mma(sums[bit], {bytes(first, 0), bytes(second, 0), bytes(first, 4), bytes(second, 4)}, query[8 * w + bit],
        query[8 * w + bit + 4]);
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) scores[c] = 2 * (2 * (2 * sums[0][c] + sums[1][c]) + sums[2][c]) + sums[3][c];
}

template <int kSize>
__device__ float estimate_mass(const ChunkSigns<kSize>& signs, const PageScales& scales,
                               const QueryQuarter<kSize>& query, const Rounding (&heads)[2]) {
  constexpr int kTokens = ChunkSigns<kSize>::kTokens, kCentre = ChunkSigns<kSize>::kCentre;
  const int odd = lane_index() / 4 % 2;
  int products[4];
  float scores[2][kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; i += 2) {
    score_codes(signs, i, i + 1, query, heads, products);
#pragma unroll
    for (int c = 0; c < 4; ++c) scores[c % 2][i + c / 2] = products[c] * scales.of_token(2 * (i + c / 2), odd);
  }
  score_codes(signs, kCentre, kCentre, query, heads, products);

  float tops[2], sums[2] = {}, centres[2];
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    const float unit = heads[head].unit / 4;
    float peak = scores[head][0];
#pragma unroll
    for (const float score : scores[head]) peak = fmaxf(peak, score);
    tops[head] = fmaxf(peak, shuffle_xor(peak, 4)) * unit;
#pragma unroll
    for (const float score : scores[head]) sums[head] += fast_exp2(score * unit - tops[head]);
    centres[head] = products[head] * scales.of_centre(lane_index() / 4 % kCentreCodes) * unit;
  }
  const float centre = sum_for_own_head(centres);
  return centre + shuffle_xor(centre, 8) + (odd ? tops[1] : tops[0]) + fast_log2(sum_for_own_head(sums));
}

// By a warp, from a total in each lane. `line` is row * heads + head, with rows counted from ranking.first_row.
__device__ void store_block_mass(const Ranking& ranking, int line, float total) {
  const float mass = LogSum{total, 1}.logarithm_over_warp();
  if (lane_index() == 0) ranking.block_masses[line * gridDim.x + blockIdx.x] = mass;
}

// Grid: (blocks, kv_heads * tiles, rows).
template <int kSize>
__global__ void __launch_bounds__(kThreads, kSize > 256 ? 1 : 2)
    estimate_for_row(const __grid_constant__ ChooseArgs args, const __grid_constant__ Ranking ranking) {
  __shared__ __align__(16) QueryQuarter<kSize> queries[kTileHeads][4];
  __shared__ Rounding roundings[kTileHeads];
  __shared__ float totals[kTileHeads][kWarpSize];
  let_next_kernel_start();
  const int row = ranking.first_row + blockIdx.z;
  const int group = args.kv.shape.group();
  const int kv_head = blockIdx.y / ranking.tiles;
  const int first_member = blockIdx.y % ranking.tiles * kTileHeads;
  const int first_line = blockIdx.z * args.kv.shape.heads + kv_head * group + first_member;
  const Recall::Candidates candidates = args.candidates(row);
  const int chunks = ceil_div(candidates.end, kChunkPages);
  if (blockIdx.x * kWarps >= chunks) return wait_for_earlier_kernels();
  const ChunkReader<kSize> reader(args.kv, locate_row(args.batch, row).sequence, kv_head, chunks);
  wait_for_earlier_kernels();

  Query<kSize> own;
  own.load(args, row, kv_head, min(first_member + warp_index(), group - 1));
  ChunkSigns<kSize> next;
  reader.load(0, next);
  const Rounding rounding = own.store(queries[warp_index()]);
  if (lane_index() == 0) roundings[warp_index()] = rounding;
  __syncthreads();

  QueryQuarter<kSize> query;
#pragma unroll
  for (int i = 0; i < sizeof(query) / sizeof(query[0]); ++i) query[i] = queries[lane_index() / 4][lane_index() % 4][i];
  const Rounding heads[] = {roundings[lane_index() % 4 * 2], roundings[lane_index() % 4 * 2 + 1]};
  const int first_mass =
      first_member + own_head() < group
          ? ranking.first_mass(blockIdx.z * args.kv.shape.kv_heads + kv_head, group, first_member + own_head()) +
                own_page()
          : -1;
  LogSum total;
#pragma unroll 1
  for (int i = 0; reader.has(i); ++i) {
    const ChunkSigns<kSize> signs = next;
    reader.load(i + 1, next);
    const int page = reader.chunk(i) * kChunkPages + own_page();
    const float mass = estimate_mass(signs, PageScales(reader.scales(i), own_page()), query, heads);
    if (first_mass >= 0) ranking.page_masses[first_mass + reader.chunk(i) * kChunkPages * group] = mass;
    if (page >= candidates.begin && page < candidates.end) total.add(mass);
  }
  totals[own_head()][warp_index() * kChunkPages + own_page()] = total.logarithm();
  __syncthreads();
  if (first_member + warp_index() < group)
    store_block_mass(ranking, first_line + warp_index(), totals[warp_index()][lane_index()]);
}

// For drafts the operands change places. Lines fill the tiles whatever the group, and with t = lane % 4 a lane gets all
// of page t's scores for lines g and g + 8.
template <int kSize>
struct DraftMemory {
  static constexpr int kSteps = 4 * ChunkSigns<kSize>::kWords;

  struct alignas(16) Line {
    int end;    // of its candidates
    int index;  // row * heads + head
    int first_mass;
  };

  uint4 queries[kDraftLines / kTileLines][kSteps][kWarpSize];
  Line lines[kDraftLines];
  Rounding roundings[kDraftLines];
  float totals[kDraftLines][kWarpSize];
  QueryQuarter<kSize> rounded[kWarps][4];
};

using TileScores = int[kPageTokens / 2 + 1][4];  // the last are of two of the centre's codes

// A chunk's signs with a byte for each.
template <int kSize>
struct SpreadSigns {
  static constexpr int kSteps = DraftMemory<kSize>::kSteps;
  static constexpr int kTokens = ChunkSigns<kSize>::kTokens;

  __device__ static uint32_t spread(uint32_t word, int step, int half) {
    return __funnelshift_r(word, word, step % 4 + half * 4 - 1) & 0x02020202U;
  }

  __device__ explicit SpreadSigns(const ChunkSigns<kSize>& signs) : centre(signs.quarters[signs.kCentre]) {
#pragma unroll
    for (int i = 0; i < kSteps * kTokens * 2; ++i) {
      const int step = i / 2 / kTokens, token = i / 2 % kTokens;
      bytes[step][token][i % 2] = computed_here(spread(signs.word(token, step / 4), step, i % 2));
    }
  }

  __device__ void score(const DraftMemory<kSize>& memory, int tile, TileScores& scores) const {
#pragma unroll
    for (int i = 0; i < 4 * (kTokens + 1); ++i)
      scores[i / 4][i % 4] = memory.roundings[tile * kTileLines + i % 4 / 2 * 8 + lane_index() / 4].start;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 query = memory.queries[tile][step][lane_index()];
#pragma unroll
      for (int token = 0; token < kTokens; ++token)
        mma(scores[token], {query.x, query.y, query.z, query.w}, bytes[step][token][0], bytes[step][token][1]);
      const uint32_t word = computed_here(centre.words[step / 4]);
      mma(scores[kTokens], {query.x, query.y, query.z, query.w}, spread(word, step, 0), spread(word, step, 1));
    }
  }

  uint32_t bytes[kSteps][kTokens][2];
  typename ChunkSigns<kSize>::Quarter centre;  // spread anew for each tile, to spare registers
};

// The lines of `count` rows from `first` on. The last one fills up its tile.
template <int kSize>
__device__ void load_lines(const ChooseArgs& args, const Ranking& ranking, int first, int count,
                           DraftMemory<kSize>& memory) {
  constexpr int kAtOnce = kDraftLines / kWarps / 2;
  constexpr int kQuarterWords = sizeof(QueryQuarter<kSize>) / sizeof(uint32_t);
  const int group = args.kv.shape.group();
  const int last = count * group - 1;
  const int end = round_up(last + 1, kTileLines);
  for (int line = threadIdx.x; line < end; line += kThreads) {
    const int row = first + min(line, last) / group;
    memory.lines[line].end = args.candidates(ranking.first_row + row).end;
    memory.lines[line].index = row * args.kv.shape.heads + blockIdx.y * group + min(line, last) % group;
    memory.lines[line].first_mass = ranking.first_mass(row * gridDim.y + blockIdx.y, group, min(line, last) % group);
  }
#pragma unroll 1
  for (int from = warp_index(); from < end; from += kAtOnce * kWarps) {
    Query<kSize> own[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int line = min(from + i * kWarps, last);
      own[i].load(args, ranking.first_row + first + line / group, blockIdx.y, line % group);
    }
#pragma unroll
    for (int i = 0, line = from; i < kAtOnce && line < end; ++i, line += kWarps) {
      memory.roundings[line] = own[i].store(memory.rounded[warp_index()]);
      memory.totals[line][lane_index()] = kNoMass;
      sync_warp();
      for (int word = lane_index() % 8; word < kQuarterWords; word += 8) {
        uint4& fragment = memory.queries[line / kTileLines][word / 8 * 4 + word % 4][line % 8 * 4 + lane_index() / 8];
        reinterpret_cast<uint32_t*>(&fragment)[word % 8 / 4 * 2 + line % kTileLines / 8] =
            memory.rounded[warp_index()][lane_index() / 8][word];
      }
      sync_warp();
    }
  }
  __syncthreads();
}

// A lane's two pages of a tile, half way to their masses. The next tile's products run while it finishes.
template <int kSize>
struct PendingMasses {
  __device__ PendingMasses(const TileScores& scores, const uint4* of_chunk, int tile, DraftMemory<kSize>& memory) {
    const PageScales scales(of_chunk, computed_here(lane_index() % kChunkPages));  // anew, to spare registers
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float unit = memory.roundings[tile * kTileLines + side * 8 + lane_index() / 4].unit;
      float peak = -INFINITY;
#pragma unroll
      for (int token = 0; token < kPageTokens; ++token) {
        exponents[side][token] = scores[token / 2][2 * side + token % 2] * scales.of_token(token);
        peak = fmaxf(peak, exponents[side][token]);
      }
#pragma unroll
      for (float& exponent : exponents[side]) exponent = exponent * unit - peak * unit;
      const int* of_centre = scores[kPageTokens / 2] + 2 * side;
      const int code = 2 * lane_index() % kCentreCodes;
      const float centre = of_centre[0] * scales.of_centre(code) + of_centre[1] * scales.of_centre(code + 1);
      tops[side] = (peak + centre + shuffle_xor(centre, 1)) * unit;
    }
  }

  __device__ void finish(float* masses, int tile, int page, int begin, DraftMemory<kSize>& memory) const {
    const int first = tile * kTileLines + lane_index() / 4;
    const int column = (warp_index() * kChunkPages + lane_index()) % kWarpSize;
    LogSum totals[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto line = memory.lines[first + side * 8];
      float sum = 0;
#pragma unroll
      for (const float exponent : exponents[side]) sum += fast_exp2(exponent);
      const float mass = masses[line.first_mass] = tops[side] + fast_log2(sum);
      totals[side] = {memory.totals[first + side * 8][column], 1};
      totals[side].add(page >= begin && page < line.end ? mass : -INFINITY);
    }
    for (int side = 0; side < 2; ++side) memory.totals[first + side * 8][column] = totals[side].logarithm();
  }

  float exponents[2][kPageTokens];
  float tops[2];
};

// For `count` rows of one sequence, which share the reading and spreading of its signs.
template <int kSize>
__device__ void estimate_for_run(const ChooseArgs& args, const Ranking& ranking, int first, int count) {
  extern __shared__ uint4 draft_memory[];
  auto& memory = *reinterpret_cast<DraftMemory<kSize>*>(draft_memory);
  const int first_row = ranking.first_row + first;
  const Recall::Candidates candidates = args.candidates(first_row + min(lane_index(), count - 1));
  const int begin = warp_max(candidates.begin);  // the same in all rows that have any
  const int chunks = ceil_div(warp_max(candidates.end), kChunkPages);
  if (blockIdx.x * kWarps >= chunks) return wait_for_earlier_kernels();
  const ChunkReader<kSize> reader(args.kv, locate_row(args.batch, first_row).sequence, blockIdx.y, chunks);
  wait_for_earlier_kernels();

  ChunkSigns<kSize> next;
  reader.load(0, next);
  load_lines(args, ranking, first, count, memory);
  const int lines = count * args.kv.shape.group();
#pragma unroll 1
  for (int i = 0; reader.has(i); ++i) {
    const SpreadSigns<kSize> signs(next);
    const uint4* scales = reader.scales(i);
    reader.load(i + 1, next);
    const int first_page = reader.chunk(i) * kChunkPages, own = lane_index() % kChunkPages;
    float* masses = ranking.page_masses + first_page * args.kv.shape.group() + own;
    TileScores scores;
    signs.score(memory, 0, scores);
    int tile = 0;
#pragma unroll 1
    for (; (tile + 1) * kTileLines < lines; ++tile) {
      const PendingMasses<kSize> pending(scores, scales, tile, memory);
      signs.score(memory, tile + 1, scores);
      pending.finish(masses, tile, first_page + own, begin, memory);
    }
    PendingMasses<kSize>(scores, scales, tile, memory).finish(masses, tile, first_page + own, begin, memory);
  }
  __syncthreads();
#pragma unroll 6
  for (int line = warp_index(); line < lines; line += kWarps)
    store_block_mass(ranking, memory.lines[line].index, memory.totals[line][lane_index()]);
  __syncthreads();
}

// Grid: (blocks, kv_heads, groups of rows).
template <int kSize>
__global__ void __launch_bounds__(kThreads, 1)
    estimate_for_drafts(const __grid_constant__ ChooseArgs args, const __grid_constant__ Ranking ranking, int rows) {
  let_next_kernel_start();
  const int end = rows * (blockIdx.z + 1) / gridDim.z;
  for (int first = rows * blockIdx.z / gridDim.z, count = 0; first < end; first += count) {
    const Span& span = args.batch.spans[args.batch.rows[ranking.first_row + first].span];
    count = min(span.first_row + span.rows - ranking.first_row, end) - first;
    estimate_for_run<kSize>(args, ranking, first, count);
  }
}

}  // namespace

void estimate_masses(const Context& context, const ChooseArgs& args, Ranking& ranking, int rows) {
  const AttentionShape& shape = args.kv.shape;
  with_head_size(head_index(shape).code_bits, [&](auto size) {
    if constexpr (size() <= 256) {  // longer codes would not fit the registers when spread
      if (args.batch.generated_rows > 2 * args.batch.generated_spans) {
        // Each block rounds all its rows' queries, so the fewest whole waves of them are best.
        const int groups = ceil_div(rows, kDraftLines / shape.group());
        const int wave = std::max(context.sm_count() / (shape.kv_heads * groups), 1);
        ranking.share_among(std::min(round_up(ranking.fewest_blocks(), wave), ranking.blocks));
        const Grid grid{dim3(ranking.blocks, shape.kv_heads, groups), kThreads, sizeof(DraftMemory<size()>)};
        return context.launch(estimate_for_drafts<size()>, grid, args, ranking, rows);
      }
    }
    const dim3 blocks(ranking.blocks, shape.kv_heads * ranking.tiles, rows);
    context.launch(estimate_for_row<size()>, {blocks, kThreads}, args, ranking);
  });
}

}  // namespace tidepool::cuda
