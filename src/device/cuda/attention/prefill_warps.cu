#include "device/cuda/attention/flash.cuh"
#include "device/cuda/attention/kv_pages.cuh"

// Flash attention over a wave for any card, with the queries in registers.
namespace tidepool::cuda {
namespace {

// Sixteen queries as the first operand of an mma. A lane loads those of lines g and g + 8, here called 0 and 1.
template <int kSize>
struct QueryFragments {
  uint32_t blocks[kSize / kKvBlock][2][4];

  __device__ void load(int line, const float* query) {
#pragma unroll
    for (int block = 0; block < kSize / kKvBlock; ++block) {
      float values[kOctet];
      load_query_octet(query, block, values);
      const uint4 octet = to_halves(values, kLog2E);
      blocks[block][0][line] = octet.x, blocks[block][0][2 + line] = octet.y;
      blocks[block][1][line] = octet.z, blocks[block][1][2 + line] = octet.w;
    }
  }
};

constexpr int tile_pages(int head_size) { return std::min(512 / head_size, 4); }

template <int kPlaneUnits, int kSize, int kHalves>
__device__ void score_tile(const QueryFragments<kSize>& queries, const uint4* tile, float (&scores)[kHalves][4]) {
#pragma unroll
  for (int block = 0; block < kSize / kKvBlock; ++block) {
    uint4 keys[kHalves];
#pragma unroll
    for (int i = 0; i < kHalves; ++i) keys[i] = tile[i / 2 * 2 * kPlaneUnits + (2 * block + i % 2) * kWarpSize];
#pragma unroll
    for (int i = 0; i < kHalves; ++i) mma(scores[i], queries.blocks[block][0], keys[i].x, keys[i].y);
#pragma unroll
    for (int i = 0; i < kHalves; ++i) mma(scores[i], queries.blocks[block][1], keys[i].z, keys[i].w);
  }
}

// By the whole block, where pairs of warps share their lines. The sums meet in the place of the tile's keys.
template <int kHalves>
__device__ void add_partner(uint4* keys, float (&scores)[kHalves][4]) {
  auto* sums = reinterpret_cast<float4*>(keys);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kHalves; ++i)
    sums[i * kWaveThreads + threadIdx.x] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kHalves; ++i) {
    const float4 other = sums[i * kWaveThreads + (threadIdx.x ^ kWarpSize)];
    scores[i][0] += other.x, scores[i][1] += other.y, scores[i][2] += other.z, scores[i][3] += other.w;
  }
}

template <int kPlaneUnits, int kSize, int kPages>
__device__ void add_values(WarpSoftmax<kSize, kPages>& own, const uint4* tile, const float (&scores)[2 * kPages][4]) {
#pragma unroll
  for (int page = 0; page < kPages; ++page) {
    uint32_t weights[4];
    own.exponentiate(scores, page, weights);
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
      const uint4 values = tile[(2 * page + 1) * kPlaneUnits + i * kWarpSize];
      mma(own.weighted[2 * i], weights, values.x, values.y);
      mma(own.weighted[2 * i + 1], weights, values.z, values.w);
    }
  }
}

// Shared memory holds two tiles of pages.
template <int kSize, bool kSparse>
__global__ void __launch_bounds__(kWaveThreads, 1) attend_wave(const __grid_constant__ WaveArgs args) {
  using Block = WaveBlock<kSize, tile_pages(kSize), kSparse>;
  extern __shared__ uint4 tiles[];
  wait_for_earlier_kernels();
  const Block block(args);
  if (block.begin == block.end && !args.wave.first) return;

  const auto load_tile = [&](int tile) {
    if (tile >= block.end) return;
    uint4* to = tiles + (tile & 1) * Block::kTileUnits + threadIdx.x;
    const uint4* from = block.expanded(tile) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < Block::kTileUnits; i += kWaveThreads) copy_async(to + i, from + i);
    commit_copies();
  };
  load_tile(block.begin);

  QueryFragments<kSize / Block::kLineWarps> queries;
  queries.load(0, block.query(0));
  queries.load(1, block.query(1));
  typename Block::Softmax own;
  block.resume(own);

  // The two warps of a scheduler start their loads at different times, so that one multiplies meanwhile.
  const bool loads_first = warp_index() >= kWaveWarps / 2;
  for (int tile = block.begin; tile < block.end; ++tile) {
    wait_for_copies<0>();
    __syncthreads();
    uint4* whole = tiles + (tile & 1) * Block::kTileUnits;
    const uint4* part = whole + block.first_dimension() * kPageTokens / kOctet + lane_index();
    typename Block::Softmax::Scores scores = {};
    if (loads_first) load_tile(tile + 1);
    score_tile<plane_units(kSize)>(queries, part, scores);
    if (!loads_first) load_tile(tile + 1);
    if constexpr (Block::kLineWarps > 1) add_partner(whole, scores);
    block.admit(block.stored_tile(tile), scores, own);
    add_values<plane_units(kSize)>(own, part, scores);
  }
  block.store(own);
}

}  // namespace

void attend_in_warps(const Context& context, dim3 blocks, const WaveArgs& args) {
  with_head_size(args.attend.kv.shape.head_size, [&](auto size) {
    const size_t shared_bytes = 2 * WaveBlock<size(), tile_pages(size()), false>::kTileUnits * sizeof(uint4);
    context.launch(args.wave.sparse ? attend_wave<size(), true> : attend_wave<size(), false>,
                   {blocks, kWaveThreads, shared_bytes}, args);
  });
}

}  // namespace tidepool::cuda
