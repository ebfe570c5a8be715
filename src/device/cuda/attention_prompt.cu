#include <algorithm>

#include "device/cuda/attention.cuh"
#include "device/cuda/attention_blocks.cuh"
#include "device/cuda/attention_tiles.cuh"
#include "device/cuda/kv_pages.cuh"

// Flash attention for a run of prompt rows. Its history passes in waves, newest first: chunks on the host are copied to
// the card, all are expanded once to f16 fragments, and every block then reads those. A line is one row's query head;
// the lines of a KV head are numbered row * group + member, so that any group fills the tiles. A sparse run skips
// the chunks that none of its query blocks keeps, and each block walks its own list.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpLines = 16;
constexpr int kMaxBlockLines = kWarps * kWarpLines;
static_assert(kQueryBlockRows % kMaxBlockLines == 0);  // so that no block of lines serves two query blocks
constexpr size_t kExpandedBytes = 32 << 20;
// Each wave reads and writes the running softmax, which costs a sparse run more than its products.
constexpr int kSparseWaveGrowth = 4;
constexpr int kMaxSplitBlocks = 264;
constexpr int kMinSplitTokens = 256;

// A line's peak may lag its scores by this much, which spares most rescaling. Weights stay well within f16.
constexpr float kPeakSlack = 8;

// A warp's registers hold 256 dimensions of its lines, so two warps share those of a larger head.
constexpr int line_warps(int head_size) { return ceil_div(head_size, 256); }
constexpr int block_lines(int head_size) { return kMaxBlockLines / line_warps(head_size); }

// A page as uint4s: keys [block][half of the tokens][lane], then values [slice][fragment][lane].
constexpr int plane_units(int head_size) { return kPageTokens * head_size / kOctet; }
constexpr int tile_pages(int head_size) { return std::min(512 / head_size, 4); }
constexpr int tile_units(int head_size) { return tile_pages(head_size) * 2 * plane_units(head_size); }

struct Workspace {
  Workspace(Carver& carver, const AttentionShape& shape, const OpLimits& limits) : lists(carver, shape, limits) {
    const size_t chunk_units = shape.kv_heads * kChunkPages * 2 * plane_units(shape.head_size);
    const int chunks = ceil_div(limits.context, kChunkTokens);
    usual_chunks = std::clamp<int>(kExpandedBytes / sizeof(uint4) / chunk_units, 1, chunks);
    wave_chunks = std::min(usual_chunks * (limits.sparse ? kSparseWaveGrowth : 1), chunks);
    most_splits = ceil_div(usual_chunks * kChunkTokens, kMinSplitTokens);
    const size_t lines = static_cast<size_t>(limits.rows) * shape.heads;
    const size_t split_lines = std::min<size_t>(lines * most_splits, kMaxSplitBlocks * block_lines(shape.head_size));
    expanded = carver.take<uint4>(wave_chunks * chunk_units);
    staged = carver.take<std::byte>(limits.paged ? wave_chunks * shape.chunk_bytes() : 0);
    weighted = carver.take<float>(split_lines * shape.head_size);
    totals = carver.take<float2>(std::max(lines, split_lines));
  }

  BlockLists lists;
  int usual_chunks;  // of a wave
  int wave_chunks;   // of the longest
  int most_splits;
  uint4* expanded;    // [kv_heads][wave_chunks][kChunkPages] pages
  std::byte* staged;  // [wave_chunks][chunk_bytes]: copies of those whose home is on the host
  float* weighted;    // used only if the run is split
  float2* totals;
};

struct Wave {
  int first_chunk;
  int chunks;
  bool first;
  bool sparse;
};

// Grid: (chunks, kv_heads). A warp takes one plane.
__global__ void __launch_bounds__(kThreads)
    expand_chunks(const KvLayer kv, const PromptRun run, const Wave wave, const Workspace workspace) {
  static_assert(kWarps == 2 * kChunkPages);
  const AttentionShape& shape = kv.shape;
  const int chunk = wave.first_chunk + blockIdx.x;
  const int page = chunk * kChunkPages + warp_index() / 2;
  const ChunkHome home = kv.tables.homes[chunk_id(kv, run.sequence, chunk)];
  const std::byte* data = (home.location == Location::device ? home.data + kv.offset
                                                             : workspace.staged + blockIdx.x * shape.chunk_bytes()) +
                          page_offset(shape, blockIdx.y, page);
  uint4* out =
      workspace.expanded + lane_index() +
      ((blockIdx.y * workspace.wave_chunks + blockIdx.x) * kWarps + warp_index()) * plane_units(shape.head_size);
  begin_kernel();
  if (wave.sparse && workspace.lists.needed[chunk] == 0) return;

  if (warp_index() % 2 == 0) {
    // Column g of a tile of scores is the token whose value that column's lanes hold.
    const int token = lane_index() / 8 + lane_index() / 4 % 2 * 4;
    AllTypes::with(shape.key_type, [&](auto type) {
      const PlaneView plane({type(), shape.head_size}, data);
#pragma unroll 4
      for (int i = 0; i < 2 * shape.head_size / kKvBlock; ++i) {
        out[i * kWarpSize] = read_octet<type()>(plane, token + i % 2 * 8, i / 2, lane_index() % 4);
      }
    });
    return;
  }
  const std::byte* values = data + shape.keys().bytes();
  AllTypes::with(shape.value_type, [&](auto type) {
    const PlaneView plane({type(), shape.head_size}, values);
#pragma unroll 1
    for (int slice = 0; slice < shape.head_size / kSliceSize; ++slice) {
      uint4 fragments[4];
      value_fragments<type()>(plane, slice, fragments, run.end - page * kPageTokens);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint4 f = fragments[j];
        out[(slice * 4 + j) * kWarpSize] = {f.x, f.z, f.y, f.w};  // two B operands, each in neighbouring registers
      }
    }
  });
}

// The running softmax of a warp's 16 lines, in its kSize dimensions. A lane works on lines g and g + 8, here called 0
// and 1.
template <int kHeadSize>
struct WarpSoftmax {
  static constexpr int kSize = kHeadSize / line_warps(kHeadSize);
  static constexpr int kPages = tile_pages(kHeadSize);
  static constexpr int kPlaneUnits = plane_units(kHeadSize);
  static constexpr int kBlocks = kSize / kKvBlock;
  using Scores = float[2 * kPages][4];  // [i][2 * line + c] is for value_token(i % 2 * 2 + c) of page i / 2

  QueryFragments<kSize> queries;
  float weighted[kSize / 8][4] = {};  // [8 * slice + e][2 * line + c] is for dimension e of the slice's octet 2t + c
  float peaks[2] = {kNoScore, kNoScore};
  float sums[2] = {};

  // Calls visit(four floats in memory, their four registers).
  template <typename Visit>
  __device__ void for_each_quad(int line, float* values, const Visit& visit) {
    float* own = values + lane_index() % 4 * 2 * kOctet;
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
      const int slice = i / 4, c = i / 2 % 2, e = i % 2 * 4;
      float(*w)[4] = weighted + 8 * slice + e;
      const int at = 2 * line + c;
      visit(*reinterpret_cast<float4*>(own + (slice * kSliceSize + c * kOctet + e)), w[0][at], w[1][at], w[2][at],
            w[3][at]);
    }
  }

  __device__ void resume(int line, float* values, float2 total) {
    for_each_quad(line, values, [](float4 from, float& a, float& b, float& c, float& d) {
      a = from.x, b = from.y, c = from.z, d = from.w;
    });
    peaks[line] = total.x;
    sums[line] = lane_index() % 4 == 0 ? total.y : 0;
  }

  __device__ void score(const uint4* tile, Scores& scores) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint4 keys[2 * kPages];
#pragma unroll
      for (int i = 0; i < 2 * kPages; ++i) keys[i] = tile[i / 2 * 2 * kPlaneUnits + (2 * block + i % 2) * kWarpSize];
#pragma unroll
      for (int i = 0; i < 2 * kPages; ++i) mma(scores[i], queries.blocks[block][0], keys[i].x, keys[i].y);
#pragma unroll
      for (int i = 0; i < 2 * kPages; ++i) mma(scores[i], queries.blocks[block][1], keys[i].z, keys[i].w);
    }
  }

  // By the whole block, where pairs of warps share their lines. The sums meet in the place of the tile's keys.
  __device__ static void add_partner(uint4* keys, Scores& scores) {
    auto* sums = reinterpret_cast<float4*>(keys);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kPages; ++i)
      sums[i * kThreads + threadIdx.x] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kPages; ++i) {
      const float4 other = sums[i * kThreads + (threadIdx.x ^ kWarpSize)];
      scores[i][0] += other.x, scores[i][1] += other.y, scores[i][2] += other.z, scores[i][3] += other.w;
    }
  }

  // Leaves the tile's tokens from `first` to `last`.
  __device__ static void mask(int line, int first, int last, Scores& scores) {
#pragma unroll
    for (int i = 0; i < 4 * kPages; ++i) {
      const int token = i / 4 * kPageTokens + value_token(i % 4);
      float& score = scores[i / 2][2 * line + i % 2];
      score = token < first || token > last ? -INFINITY : score;
    }
  }

  __device__ void raise_peaks(const Scores& scores) {
    float tops[2] = {peaks[0], peaks[1]};
#pragma unroll
    for (int i = 0; i < 8 * kPages; ++i) tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], scores[i / 4][i % 4]);
    if (ballot(tops[0] - peaks[0] > kPeakSlack || tops[1] - peaks[1] > kPeakSlack) == 0) return;
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const float top = warp_max<4>(tops[line]);
      const float shrink = fast_exp2(peaks[line] - top);
      peaks[line] = top;
      sums[line] *= shrink;
#pragma unroll
      for (auto& w : weighted) w[2 * line] *= shrink, w[2 * line + 1] *= shrink;
    }
  }

  __device__ void add_values(const uint4* tile, const Scores& scores) {
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      uint32_t weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int line = i % 2;
        const float first = fast_exp2(scores[2 * page + i / 2][2 * line] - peaks[line]);
        const float second = fast_exp2(scores[2 * page + i / 2][2 * line + 1] - peaks[line]);
        sums[line] += first + second;
        weights[i] = pack_halves(first, second);
      }
#pragma unroll
      for (int i = 0; i < kSize / 16; ++i) {
        const uint4 values = tile[(2 * page + 1) * kPlaneUnits + i * kWarpSize];
        mma(weighted[2 * i], weights, values.x, values.y);
        mma(weighted[2 * i + 1], weights, values.z, values.w);
      }
    }
  }
};

// Grid: (tiles of lines, kv_heads, splits). Shared memory holds two tiles of pages.
template <int kSize, bool kSparse>
__global__ void __launch_bounds__(kThreads, 1) attend_wave(const AttendArgs args, const PromptRun run, const Wave wave,
                                                           const Workspace workspace, const SplitSoftmax softmax) {
  constexpr int kTileTokens = tile_pages(kSize) * kPageTokens;
  constexpr int kTileUnits = tile_units(kSize);
  constexpr int kChunkTiles = kChunkTokens / kTileTokens;
  constexpr int kBlockLines = block_lines(kSize);
  constexpr int kLineWarps = line_warps(kSize);
  extern __shared__ uint4 tiles[];
  wait_for_earlier_kernels();
  const AttentionShape& shape = args.kv.shape;
  const int group = shape.group();
  const int last_line = run.rows * group - 1;
  const int block_line = (gridDim.x - 1 - blockIdx.x) * kBlockLines;  // the longest blocks first
  const auto line_of = [&](int line) {
    return block_line + warp_index() / kLineWarps * kWarpLines + lane_index() / 4 + 8 * line;
  };
  const auto position_of = [&](int line) {
    return args.batch.rows[run.first_row + min(line, last_line) / group].position;
  };
  const auto head_index = [&](int line) {  // in [rows][heads]
    const int clamped = min(line_of(line), last_line);
    return static_cast<size_t>(clamped / group) * shape.heads + blockIdx.y * group + clamped % group;
  };
  const size_t split_offset = static_cast<size_t>(blockIdx.z) * run.rows * shape.heads;

  const int first_position = position_of(block_line);
  const int last_position = position_of(block_line + kBlockLines - 1);
  const int wave_tile = wave.first_chunk * kChunkTiles;
  int first_tile = max(wave_tile, shape.first_visible(first_position) / kTileTokens);
  int tile_count = max(min(wave_tile + wave.chunks * kChunkTiles, last_position / kTileTokens + 1) - first_tile, 0);
  // Tiles are numbered as they lie in the sequence or, in a sparse run, in the query block's list.
  const BlockLists& lists = workspace.lists;
  const size_t list = size_t{block_line / (kQueryBlockRows * group) * gridDim.y + blockIdx.y} * lists.stride;
  const auto stored_tile = [&](int tile) {
    return kSparse ? lists.chunks[list + tile / kChunkTiles] * kChunkTiles + tile % kChunkTiles : tile;
  };
  if constexpr (kSparse) {
    const int end_chunk = wave.first_chunk + ceil_div(tile_count, kChunkTiles);
    first_tile = lists.before[list + wave.first_chunk] * kChunkTiles;
    tile_count = lists.before[list + end_chunk] * kChunkTiles - first_tile;
  }
  const int begin = first_tile + tile_count * blockIdx.z / softmax.splits;
  const int end = first_tile + tile_count * (blockIdx.z + 1) / softmax.splits;
  if (begin == end && !wave.first) return;

  const uint4* expanded = workspace.expanded + blockIdx.y * workspace.wave_chunks * kChunkTiles * kTileUnits;
  const auto load_tile = [&](int tile) {
    if (tile >= end) return;
    uint4* to = tiles + (tile & 1) * kTileUnits + threadIdx.x;
    const uint4* from = expanded + (stored_tile(tile) - wave_tile) * kTileUnits + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kTileUnits; i += kThreads) copy_async(to + i, from + i);
    commit_copies();
  };
  load_tile(begin);

  WarpSoftmax<kSize> warp;
  const int first_dimension = warp_index() % kLineWarps * (kSize / kLineWarps);
#pragma unroll
  for (int line = 0; line < 2; ++line) {
    warp.queries.load(
        line,
        args.queries + (static_cast<size_t>(run.first_row) * shape.heads + head_index(line)) * kSize + first_dimension);
    const size_t at = split_offset + head_index(line);
    if (!wave.first && line_of(line) <= last_line)
      warp.resume(line, softmax.weighted + at * kSize + first_dimension, softmax.totals[at]);
  }

  // The two warps of a scheduler start their loads at different times, so that one multiplies meanwhile.
  const bool loads_first = warp_index() >= kWarps / 2;
  const int first_common = shape.first_visible(last_position);  // from here to first_position, all lines see all
  for (int tile = begin; tile < end; ++tile) {
    wait_for_copies<0>();
    __syncthreads();
    const uint4* own = tiles + (tile & 1) * kTileUnits + first_dimension * kPageTokens / kOctet + lane_index();
    typename WarpSoftmax<kSize>::Scores scores = {};
    if (loads_first) load_tile(tile + 1);
    warp.score(own, scores);
    if (!loads_first) load_tile(tile + 1);
    if constexpr (kLineWarps > 1) warp.add_partner(tiles + (tile & 1) * kTileUnits, scores);
    if (shape.score_cap > 0) {
#pragma unroll
      for (int i = 0; i < 8 * tile_pages(kSize); ++i)
        scores[i / 4][i % 4] = capped(scores[i / 4][i % 4], shape.score_cap);
    }
    const int first_token = stored_tile(tile) * kTileTokens;
    if (first_token < first_common || first_token + kTileTokens - 1 > first_position) {
#pragma unroll
      for (int line = 0; line < 2; ++line) {
        const int position = position_of(line_of(line));
        warp.mask(line, shape.first_visible(position) - first_token, position - first_token, scores);
      }
    }
    warp.raise_peaks(scores);
    warp.add_values(own, scores);
  }

#pragma unroll
  for (int line = 0; line < 2; ++line) {
    const float sum = warp_sum<4>(warp.sums[line]);
    if (line_of(line) > last_line) continue;
    const size_t at = split_offset + head_index(line);
    warp.for_each_quad(line, softmax.weighted + at * kSize + first_dimension,
                       [](float4& to, float a, float b, float c, float d) {
                         to = {a, b, c, d};
                       });
    if (lane_index() % 4 == 0) softmax.totals[at] = {warp.peaks[line], sum};
  }
}

// A run with too few blocks to keep the card busy splits each wave's keys among several. Each split costs a little.
int best_splits(int blocks, int most, int sm_count) {
  const auto time = [&](int splits) { return ceil_div(blocks * splits, sm_count) * (1.0 / splits + 0.02); };
  int best = 1;
  for (int splits = 2; splits <= most && blocks * splits <= kMaxSplitBlocks; ++splits)
    best = time(splits) < time(best) ? splits : best;
  return best;
}

// A wave's homes as the host knows them. `needed` is as in BlockLists, or empty if all are.
class WaveHomes {
 public:
  WaveHomes(const KvLayer& kv, int sequence, const Wave& wave, std::span<const uint8_t> needed)
      : kv_(kv),
        first_(sequence * kv.chunks_per_sequence + wave.first_chunk),
        chunks_(wave.chunks),
        needed_(wave.sparse ? needed.subspan(wave.first_chunk, wave.chunks) : needed) {}

  bool any_needed() const { return needed_.empty() || std::ranges::count(needed_, 1) > 0; }
  bool any_to_stage() const {
    for (int i = 0; i < chunks_; ++i) {
      if (must_stage(i)) return true;
    }
    return false;
  }

  // One copy for each run of evenly spaced homes. CUDA refuses a run that happens to span two allocations.
  void stage(std::byte* staged, cudaStream_t stream) const {
    const size_t bytes = kv_.shape.chunk_bytes();
    for (int first = 0, end = 1; first < chunks_; first = end++) {
      if (!must_stage(first)) continue;
      while (end < chunks_ && continues_run(first, end)) ++end;
      if (end - first > 2) {
        const cudaError_t status =
            cudaMemcpy2DAsync(staged + first * bytes, bytes, home(first).data + kv_.offset, gap(first + 1), bytes,
                              end - first, cudaMemcpyHostToDevice, stream);
        if (status == cudaSuccess) continue;
        cudaGetLastError();
      }
      for (int i = first; i < end; ++i) {
        TIDEPOOL_CUDA_CHECK(
            cudaMemcpyAsync(staged + i * bytes, home(i).data + kv_.offset, bytes, cudaMemcpyHostToDevice, stream));
      }
    }
  }

 private:
  const ChunkHome& home(int i) const { return kv_.host_tables.homes[kv_.host_tables.ids[first_ + i]]; }
  bool must_stage(int i) const { return home(i).location != Location::device && (needed_.empty() || needed_[i] != 0); }
  intptr_t gap(int i) const {
    return reinterpret_cast<intptr_t>(home(i).data) - reinterpret_cast<intptr_t>(home(i - 1).data);
  }
  bool continues_run(int first, int i) const {
    return must_stage(i) && home(i).location == home(first).location && gap(i) == gap(first + 1) && gap(i) > 0;
  }

  const KvLayer& kv_;
  int first_;
  int chunks_;
  std::span<const uint8_t> needed_;
};

}  // namespace

size_t Attention::prompt_bytes(const AttentionShape& shape, const OpLimits& limits) {
  Carver carver;
  const Workspace workspace(carver, shape, limits);
  return carver.bytes();
}

void Attention::attend_prompt(const AttendArgs& args, const PromptRun& run) {
  const AttentionShape& shape = args.kv.shape;
  Carver carver(context_.workspace().data());
  const Workspace workspace(carver, shape, limits_);
  const int first_chunk = shape.first_visible(run.start) / kChunkTokens;
  const int end_chunk = ceil_div(run.end, kChunkTokens);
  // The host starts the copies, so it waits to learn which are needed.
  const bool sparse = args.kept != nullptr && run.blocks > 0;
  const std::vector<uint8_t> needed = sparse ? workspace.lists.make(context_, args, run) : std::vector<uint8_t>();

  const int line_tiles = ceil_div(run.rows * shape.group(), block_lines(shape.head_size));
  const int useful = std::min((end_chunk - first_chunk) * kChunkTokens / kMinSplitTokens, workspace.most_splits);
  const int splits = best_splits(line_tiles * shape.kv_heads, useful, context_.sm_count());
  float* own_output = args.out + static_cast<size_t>(run.first_row) * shape.heads * shape.head_size;
  const SplitSoftmax softmax{
      splits > 1 ? workspace.weighted : own_output, workspace.totals, nullptr, splits, run.first_row, run.rows};

  const auto attend = [&](const Wave& wave) {
    with_head_size(shape.head_size, [&](auto size) {
      const Grid grid{dim3(line_tiles, shape.kv_heads, splits), kThreads, 2 * tile_units(size()) * sizeof(uint4)};
      context_.launch(sparse ? attend_wave<size(), true> : attend_wave<size(), false>, grid, args, run, wave, workspace,
                      softmax);
    });
  };

  // The staging area is free once a wave is expanded, so the next wave's copies run beside this one's attention.
  Wave expanded{};
  for (int end = end_chunk, chunks = 0; end > first_chunk; end -= chunks) {
    const int wanted = sparse && chunks > 0 ? std::min(2 * chunks, workspace.wave_chunks) : workspace.usual_chunks;
    chunks = std::min(wanted, end - first_chunk);
    const Wave wave{end - chunks, chunks, end == end_chunk, sparse};
    const WaveHomes homes(args.kv, run.sequence, wave, needed);
    if (!homes.any_needed()) continue;
    const bool staging = limits_.paged && homes.any_to_stage();
    if (staging) copies_.wait_for(context_.stream());
    if (!wave.first) attend(expanded);
    if (staging) {
      homes.stage(workspace.staged, copies_.stream());
      copies_.hold_back(context_.stream());
    }
    context_.launch(expand_chunks, {dim3(chunks, shape.kv_heads), kThreads}, args.kv, run, wave, workspace);
    expanded = wave;
  }
  attend(expanded);
  finish_softmax(context_, args, softmax);
}

}  // namespace tidepool::cuda
