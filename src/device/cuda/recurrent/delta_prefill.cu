#include "base/arithmetic.h"
#include "base/assert.h"
#include "device/cuda/recurrent/delta_tiles.cuh"

// Gated DeltaNet over a prompt, 64 rows at a time on tensor cores. Within a chunk that starts from state S, let
// d_ij be the share of the state that is kept from row j to row i, and d_i that from the start. Then
//   T = (I + strictly_lower(rate_i d_ij k_i.k_j))^-1 diag(rate)      P = lower(d_ij q_i.k_j)
//   U = T (V - diag(d) K S)       O = diag(d) Q S + P U       S = d_last S + K' diag(d_last,j) U
// T and P do not depend on S, so all chunks find theirs at once and only the second line runs in sequence.
namespace tidepool::cuda {
namespace {

constexpr int kChunk = 64;
constexpr int kChunkTiles = kChunk / kTile;
constexpr int kWarps = kChunkTiles;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLaneChannels = kDeltaHead / kWarpSize;
constexpr int kConvRows = 8;  // per warp

struct alignas(16) Decays {
  float from_start[kChunk];
  float to_end[kChunk];
};

struct ChunkTerms {
  half t[kChunk][kChunk];
  half p[kChunk][kChunk];  // tiles above the diagonal are not written
  Decays decays;
};

// Rows past the span's end are zero, and change nothing.
struct Scratch {
  Scratch(std::byte* workspace, const DeltaShape& shape, int rows) : chunks(ceil_div(rows, kChunk)) {
    Arena arena(workspace);
    unit_vectors = arena.take<half>(size_t{2} * shape.key_heads * chunks * kChunk * kDeltaHead);
    terms = arena.take<ChunkTerms>(static_cast<size_t>(shape.value_heads) * chunks);
    bytes = arena.bytes();
  }

  // The heads of q, then those of k.
  __device__ half* vectors(int head, int chunk) const {
    return unit_vectors + (static_cast<size_t>(head) * chunks + chunk) * kChunk * kDeltaHead;
  }
  __device__ ChunkTerms& terms_of(int value_head, int chunk) const { return terms[value_head * chunks + chunk]; }

  int chunks;
  half* unit_vectors;
  ChunkTerms* terms;
  size_t bytes;
};

// By the whole block.
template <int kColumns>
__device__ void fetch_rows(SharedRows<kChunk, kColumns>& to, const half* from) {
  const int first = threadIdx.x * 8;
  auto* rows = to.at + first / kColumns;
#pragma unroll
  for (int row = 0; row < kChunk; row += kThreads * 8 / kColumns)
    copy_async(&rows[row][first % kColumns], from + first + row * kColumns);
}

// Leaves q and k in the scratch and v in the output. A warp takes a few rows of one head.
__global__ void __launch_bounds__(kThreads) convolve_kernel(DeltaArgs args, Span span, Scratch scratch) {
  begin_kernel();
  const int head = blockIdx.y;
  const int first = (blockIdx.x * kWarps + warp_index()) * kConvRows;
  const int channel = head * kDeltaHead + lane_index();
  float4 taps[kLaneChannels];
  float inputs[kLaneChannels][kDeltaHistory + kConvRows];
  for (int c = 0; c < kLaneChannels; ++c) taps[c] = conv_taps(args, channel + c * kWarpSize);
#pragma unroll
  for (int i = 0; i < kDeltaHistory + kConvRows; ++i) {
    const int row = min(first + i - kDeltaHistory, span.rows - 1);
    const float* from = row < 0 ? past_inputs(args, span, span.start + row) : row_inputs(args, span.first_row + row);
    for (int c = 0; c < kLaneChannels; ++c) inputs[c][i] = from[channel + c * kWarpSize];
  }
#pragma unroll
  for (int i = 0; i < kConvRows; ++i) {
    const int row = first + i;
    float values[kLaneChannels];
    float squares = 0;
    for (int c = 0; c < kLaneChannels; ++c) {
      values[c] = row < span.rows ? convolve(taps[c], inputs[c] + i) : 0;
      squares += values[c] * values[c];
    }
    if (head < 2 * args.shape.key_heads) {
      squares = warp_sum(squares);
      const float scale = head < args.shape.key_heads ? query_scale(squares) : key_scale(squares);
      half* out = scratch.vectors(head, 0) + row * kDeltaHead + lane_index();
      for (int c = 0; c < kLaneChannels; ++c) out[c * kWarpSize] = __float2half(values[c] * scale);
    } else if (row < span.rows) {
      float* out = head_outputs(args, span.first_row + row, head - 2 * args.shape.key_heads) + lane_index();
      for (int c = 0; c < kLaneChannels; ++c) out[c * kWarpSize] = values[c];
    }
  }
}

struct SolveShared {
  SharedRows<kChunk, kDeltaHead> q, k;
  float lower[kChunk][kChunk + 4];
  float log_kept[kChunk];  // since the start of the chunk
  float rates[kChunk];
};

// By one warp, two rows to a lane.
__device__ void find_decays(const DeltaArgs& args, const Span& span, int head, int chunk, SolveShared& shared,
                            Decays& decays) {
  const DeltaGates gates(args, head);
  const int first = 2 * lane_index();
  float logs[2];
  for (int i = 0; i < 2; ++i) {
    const int row = chunk * kChunk + first + i;
    const float* in = row_inputs(args, span.first_row + min(row, span.rows - 1));
    logs[i] = row < span.rows ? fmaxf(gates.log_keep(in), kLeastLogKeep) : 0;
    shared.rates[first + i] = row < span.rows ? gates.rate(in) : 0;
  }
  const float sum = inclusive_sum(logs[0] + logs[1]);
  const float total = shuffle(sum, kWarpSize - 1);
  for (int i = 0; i < 2; ++i) {
    const float log_kept = i == 0 ? sum - logs[1] : sum;
    shared.log_kept[first + i] = log_kept;
    decays.from_start[first + i] = __expf(log_kept);
    decays.to_end[first + i] = __expf(total - log_kept);
  }
}

// Column j of T, by forward substitution in f32.
template <int kRows>
__device__ void solve_column(const float (&lower)[kRows][kRows + 4], int j, float rate, float (&column)[kRows]) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    column[i] = i == j ? rate : 0;
#pragma unroll
    for (int m = 0; m < i; ++m) column[i] -= lower[i][m] * column[m];
  }
}

// Finds T and P for one chunk of one value head.
__global__ void __launch_bounds__(kThreads) solve_kernel(DeltaArgs args, Span span, Scratch scratch) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<SolveShared*>(memory);
  begin_kernel();
  const int head = blockIdx.x;
  const int chunk = blockIdx.y;
  ChunkTerms& terms = scratch.terms_of(head, chunk);
  fetch_rows(shared.q, scratch.vectors(args.shape.key_head(head), chunk));
  fetch_rows(shared.k, scratch.vectors(args.shape.key_heads + args.shape.key_head(head), chunk));
  commit_copies();
  if (warp_index() == 0) find_decays(args, span, head, chunk, shared, terms.decays);
  wait_for_copies<0>();
  __syncthreads();

  for (int tile = 0; tile <= warp_index(); ++tile) {
    auto [qk, kk] = multiply_by_keys(shared.q, shared.k, warp_index(), tile);
#pragma unroll
    for (int e = 0; e < kLaneSums; ++e) {
      const int i = warp_index() * kTile + Sums::row(e);
      const int j = tile * kTile + Sums::column(e);
      const float kept = j <= i ? __expf(shared.log_kept[i] - shared.log_kept[j]) : 0;
      shared.lower[i][j] = shared.rates[i] * kept * kk[e];
      qk[e] *= kept;
      if (e % 2 == 1) reinterpret_cast<uint32_t&>(terms.p[i][j - 1]) = pack_halves(qk[e - 1], qk[e]);
    }
  }
  __syncthreads();

  const int j = threadIdx.x;
  if (j >= kChunk) return;
  float column[kChunk];
  solve_column(shared.lower, j, shared.rates[j], column);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) terms.t[i][j] = __float2half(column[i]);
}

struct ScanShared {
  SharedRows<kChunk, kDeltaHead> q, k;
  SharedRows<kChunk, kChunk> t, p;
  Decays decays;

  __device__ void fetch(const DeltaShape& shape, const Scratch& scratch, int head, int chunk) {
    const ChunkTerms& terms = scratch.terms_of(head, chunk);
    fetch_rows(q, scratch.vectors(shape.key_head(head), chunk));
    fetch_rows(k, scratch.vectors(shape.key_heads + shape.key_head(head), chunk));
    fetch_rows(t, terms.t[0]);
    fetch_rows(p, terms.p[0]);
    if (threadIdx.x < sizeof(Decays) / sizeof(uint4))
      copy_async(reinterpret_cast<uint4*>(&decays) + threadIdx.x,
                 reinterpret_cast<const uint4*>(&terms.decays) + threadIdx.x);
    commit_copies();
  }
};

// Takes 16 values, and their part of the state, through a chunk.
__device__ void scan_chunk(const ScanShared& shared, Sums (&state)[kHeadTiles], Sums (&values)[kChunkTiles],
                           Sums (&reads)[kChunkTiles]) {
  read_chunk(
      shared.q, shared.k, shared.t, shared.p, shared.decays.from_start,
      [&](int depth, uint32_t(&a)[4]) { state[depth].round(a); }, values, reads);
  auto& changes = values;
  uint32_t a[4], b[4];
  const float kept = shared.decays.from_start[kChunk - 1];
  for_each_sum<kHeadTiles>([&](int tile, int e, int) { state[tile][e] *= kept; });
  for_each_sum<kChunkTiles>([&](int tile, int e, int row) { changes[tile][e] *= shared.decays.to_end[row]; });
#pragma unroll
  for (int depth = 0; depth < kChunkTiles; ++depth) {
    changes[depth].round(a);
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      shared.k.right(b, depth, tile);
      state[tile].add_product(a, b);
    }
  }
}

// With two stages of shared memory, a chunk arrives while the one before it is worked on.
__global__ void __launch_bounds__(kThreads) scan_kernel(DeltaArgs args, Span span, Scratch scratch, int stages) {
  extern __shared__ uint4 memory[];
  auto* shared = reinterpret_cast<ScanShared*>(memory);
  wait_for_earlier_kernels();
  const int head = blockIdx.y;
  const int first_value = (blockIdx.x * kWarps + warp_index()) * kTile;
  const int stride = args.shape.outputs();
  float* stored = head_state(args, span, head) + first_value * kDeltaHead;
  Sums state[kHeadTiles];
  for_each_sum<kHeadTiles>([&](int tile, int e, int key) { state[tile][e] = stored[Sums::row(e) * kDeltaHead + key]; });

  for (int chunk = 0; chunk < scratch.chunks; ++chunk) {
    if (stages == 1 || chunk == 0) {
      __syncthreads();
      shared->fetch(args.shape, scratch, head, chunk);
    }
    const int rows = span.rows - chunk * kChunk;
    float* out = head_outputs(args, span.first_row + chunk * kChunk, head) + first_value;
    Sums values[kChunkTiles], reads[kChunkTiles];
    for_each_sum<kChunkTiles>([&](int tile, int e, int row) {
      if (row < rows) values[tile][e] = out[row * stride + Sums::row(e)];
    });
    wait_for_copies<0>();
    __syncthreads();
    if (stages == 2 && chunk + 1 < scratch.chunks) shared[(chunk + 1) % 2].fetch(args.shape, scratch, head, chunk + 1);
    const float scale = chunk_scale(fmaxf(largest_of(state), largest_of(values)));
    if (scale != 1) multiply(state, half_scale_inverse(scale)), multiply(values, half_scale_inverse(scale));
    scan_chunk(shared[chunk & (stages - 1)], state, values, reads);
    if (scale != 1) multiply(state, scale), multiply(reads, scale);
    for_each_sum<kChunkTiles>([&](int tile, int e, int row) {
      if (row < rows) out[row * stride + Sums::row(e)] = reads[tile][e];
    });
  }
  for_each_sum<kHeadTiles>([&](int tile, int e, int key) { stored[Sums::row(e) * kDeltaHead + key] = state[tile][e]; });
}

// Normalises and gates the output, a warp to a head of a row.
__global__ void gate_outputs_kernel(DeltaArgs args, Span span) {
  begin_kernel();
  const int head = blockIdx.y * kWarps + warp_index();
  if (head >= args.shape.value_heads) return;
  const int row = span.first_row + blockIdx.x;
  const float* z = row_inputs(args, row) + args.shape.channels() + head * kDeltaHead;
  float* out = head_outputs(args, row, head);
  float gated[kLaneChannels];
  float squares = 0;
  for (int c = 0; c < kLaneChannels; ++c) {
    const int i = c * kWarpSize + lane_index();
    squares += out[i] * out[i];
    gated[c] = out[i] * args.norm[i] * silu(z[i]);
  }
  const float scale = output_scale(warp_sum(squares), args.epsilon);
  for (int c = 0; c < kLaneChannels; ++c) out[c * kWarpSize + lane_index()] = gated[c] * scale;
}

}  // namespace

size_t delta_prefill_workspace_bytes(const DeltaShape& shape, int rows) { return Scratch(nullptr, shape, rows).bytes; }

void delta_prefill(const Context& context, const DeltaArgs& args, const Span& span) {
  const Scratch scratch(context.workspace().data(), args.shape, span.rows);
  TIDEPOOL_ASSERT(scratch.bytes <= context.workspace().bytes());
  const int heads = args.shape.value_heads;
  const int stages = 2 * sizeof(ScanShared) <= context.max_shared_bytes() ? 2 : 1;
  const dim3 convolve_blocks(scratch.chunks * kChunk / (kWarps * kConvRows), args.shape.channels() / kDeltaHead);
  context.launch(convolve_kernel, {convolve_blocks, kThreads}, args, span, scratch);
  context.launch(solve_kernel, {dim3(heads, scratch.chunks), kThreads, sizeof(SolveShared)}, args, span, scratch);
  context.launch(scan_kernel, {dim3(kHeadTiles / kWarps, heads), kThreads, stages * sizeof(ScanShared)}, args, span,
                 scratch, stages);
  context.launch(gate_outputs_kernel, {dim3(span.rows, ceil_div(heads, kWarps)), kThreads}, args, span);
}

}  // namespace tidepool::cuda
