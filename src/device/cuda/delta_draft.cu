#include "device/cuda/delta_tiles.cuh"
#include "device/cuda/drafts.cuh"

// Gated DeltaNet over a draft, as one chunk of delta_prompt.cu in which d_ij is zero unless row j is row i or an
// ancestor of it. No row has a state of its own: the journal keeps k, u and the decay, from which accepting replays.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = kHeadTiles;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTaps = DeltaShape::kConvWidth;

// What a row did to a head: S = keep * S + key * change'. These follow the row's inputs in the journal.
struct alignas(16) Update {
  float key[kDeltaHead];
  float change[kDeltaHead];
  float keep;
};
static_assert(sizeof(Update) == DeltaShape::kHeadJournal * sizeof(float));

__device__ size_t update_at(const DeltaShape& shape, int row, int head) {
  return row * shape.journal_floats() + shape.channels() + head * DeltaShape::kHeadJournal;
}

// Rows past the span's end repeat its last, and none of its own rows sees them.
template <int kRows>
struct DraftShared {
  SharedRows<kRows, kDeltaHead> q, k;
  SharedRows<kRows, kRows> p;
  union {
    float lower[kRows][kRows + 4];
    SharedRows<kRows, kRows> t;
    float squares[kRows][kWarps];
  };
  const float* inputs[kRows][kTaps];  // of the convolution, oldest first
  uint64_t seen[kRows];               // bit j: row j is this one or an ancestor
  float log_keeps[kRows];
  float log_kept[kRows];  // since the start
  float kept[kRows];
  float rates[kRows];
};

template <int kRows>
__device__ void find_ancestors(const DeltaArgs& args, const Span& span, DraftShared<kRows>& shared) {
  const int own = min(static_cast<int>(threadIdx.x), span.rows - 1);
  int ancestor = span.first_row + own;
  const Row row = args.batch.rows[ancestor];
  shared.seen[threadIdx.x] = ~row.hidden & ~uint64_t{0} >> (63 - own);
  for (int back = 0; back < kTaps; ++back) {
    shared.inputs[threadIdx.x][kTaps - 1 - back] =
        ancestor >= 0 ? row_inputs(args, ancestor) : past_inputs(args, span, row.position - back);
    if (ancestor >= 0) ancestor = args.batch.rows[ancestor].parent;
  }
}

// Half of the warps make q and half k, a row at a time.
template <int kRows>
__device__ void make_unit_vectors(const float4 (&taps)[4], int channel, DraftShared<kRows>& shared) {
  const bool is_key = warp_index() % 2 == 1;
#pragma unroll 8
  for (int row = warp_index() / 2; row < kRows; row += kWarps / 2) {
    float inputs[4][kTaps];
    for (int tap = 0; tap < kTaps; ++tap) {
      const float4 four = __ldcg(reinterpret_cast<const float4*>(shared.inputs[row][tap] + channel));
      inputs[0][tap] = four.x, inputs[1][tap] = four.y, inputs[2][tap] = four.z, inputs[3][tap] = four.w;
    }
    float values[4];
    float squares = 0;
    for (int i = 0; i < 4; ++i) values[i] = convolve(taps[i], inputs[i]), squares += values[i] * values[i];
    squares = warp_sum(squares);
    const float scale = is_key ? key_scale(squares) : query_scale(squares);
    reinterpret_cast<uint2*>((is_key ? shared.k : shared.q).at[row])[lane_index()] = {
        pack_halves(values[0] * scale, values[1] * scale), pack_halves(values[2] * scale, values[3] * scale)};
  }
}

// Finds T and P, by the whole block.
template <int kRows>
__device__ void solve(DraftShared<kRows>& shared) {
  constexpr int kTiles = kRows / kTile;
  for (int tile = warp_index(); tile < kTiles * kTiles; tile += kWarps) {
    if (tile % kTiles > tile / kTiles) continue;
    auto [qk, kk] = multiply_by_keys(shared.q, shared.k, tile / kTiles, tile % kTiles);
#pragma unroll
    for (int e = 0; e < kLaneSums; ++e) {
      const int i = tile / kTiles * kTile + Sums::row(e);
      const int j = tile % kTiles * kTile + Sums::column(e);
      const float kept = (shared.seen[i] >> j & 1) != 0 ? __expf(shared.log_kept[i] - shared.log_kept[j]) : 0;
      shared.lower[i][j] = shared.rates[i] * kept * kk[e];
      shared.p.at[i][j] = __float2half(qk[e] * kept);
    }
  }
  __syncthreads();
  float column[kRows];
  if (threadIdx.x < kRows) solve_column(shared.lower, threadIdx.x, shared.rates[threadIdx.x], column);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows && threadIdx.x < kRows; ++i) shared.t.at[i][threadIdx.x] = __float2half(column[i]);
  __syncthreads();
}

// Each head's block copies a share of the rows' inputs. All of a thread's loads go out together.
__device__ void note_inputs(const DeltaArgs& args, const Span& span) {
  constexpr int kLoads = 6;
  const int width = args.shape.channels() / 4;
  const int stride = args.shape.value_heads * kThreads;
  for (int first = blockIdx.x * kThreads + threadIdx.x; first < span.rows * width; first += kLoads * stride) {
    float4 held[kLoads];
#pragma unroll
    for (int i = 0, at = first; i < kLoads; ++i, at += stride) {
      if (at < span.rows * width)
        held[i] = reinterpret_cast<const float4*>(row_inputs(args, span.first_row + at / width))[at % width];
    }
#pragma unroll
    for (int i = 0, at = first; i < kLoads; ++i, at += stride) {
      float* row = args.journal + (span.first_row + at / width) * args.shape.journal_floats();
      if (at < span.rows * width) reinterpret_cast<float4*>(row)[at % width] = held[i];
    }
  }
}

template <int kRows>
__device__ void note_keys(const DeltaArgs& args, const Span& span, const DraftShared<kRows>& shared) {
  for (int i = warp_index(); i < span.rows; i += kWarps) {
    auto& update = *reinterpret_cast<Update*>(args.journal + update_at(args.shape, span.first_row + i, blockIdx.x));
    for (int key = lane_index(); key < kDeltaHead; key += kWarpSize)
      update.key[key] = __half2float(shared.k.at[i][key]);
    update.keep = __expf(shared.log_keeps[i]);
  }
}

// Grid: (value_heads, generated spans, 2 with a journal). A warp takes 16 values; the second blocks only note inputs.
template <int kRows>
__global__ void __launch_bounds__(kThreads) delta_draft_kernel(const DeltaArgs args) {
  constexpr int kTiles = kRows / kTile;
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<DraftShared<kRows>*>(memory);
  let_next_kernel_start();
  const DeltaShape& shape = args.shape;
  const int head = blockIdx.x;
  const Span span = args.batch.spans[blockIdx.y];
  if (span.kind != SpanKind::draft) return wait_for_earlier_kernels();

  if (blockIdx.z == 1) {
    wait_for_earlier_kernels();
    return note_inputs(args, span);
  }

  const int first_value = warp_index() * kTile;
  const float* stored = head_state(args, span, head) + first_value * kDeltaHead;
  if (lane_index() == 0) prefetch_run(stored, kTile * kDeltaHead * sizeof(float));
  if (threadIdx.x < kRows) find_ancestors(args, span, shared);
  const int unit_channel = (warp_index() % 2 * shape.key_heads + shape.key_head(head)) * kDeltaHead + 4 * lane_index();
  const int value_channel = (2 * shape.key_heads + head) * kDeltaHead + first_value;
  float4 unit_taps[4], value_taps[2];
  for (int i = 0; i < 4; ++i) unit_taps[i] = conv_taps(args, unit_channel + i);
  for (int i = 0; i < 2; ++i) value_taps[i] = conv_taps(args, value_channel + Sums::row(2 * i));
  const float gains[2] = {args.norm[first_value + Sums::row(0)], args.norm[first_value + Sums::row(2)]};
  const DeltaGates gates(args, head);
  __syncthreads();
  wait_for_earlier_kernels();

  if (threadIdx.x < kRows) {
    shared.log_keeps[threadIdx.x] = fmaxf(gates.log_keep(shared.inputs[threadIdx.x][kTaps - 1]), kLeastLogKeep);
    shared.rates[threadIdx.x] = gates.rate(shared.inputs[threadIdx.x][kTaps - 1]);
  }
  make_unit_vectors(unit_taps, unit_channel, shared);
  Sums values[kTiles], reads[kTiles], factors[kTiles];
  for_each_sum<kTiles>([&](int tile, int e, int row) {
    float inputs[kTaps];
    for (int tap = 0; tap < kTaps; ++tap) inputs[tap] = __ldca(shared.inputs[row][tap] + value_channel + Sums::row(e));
    values[tile][e] = convolve(value_taps[e % 4 / 2], inputs);
    factors[tile][e] =
        __ldca(shared.inputs[row][kTaps - 1] + shape.channels() + head * kDeltaHead + first_value + Sums::row(e));
  });
  __syncthreads();
  if (threadIdx.x < kRows) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kRows; ++j) sum += (shared.seen[threadIdx.x] >> j & 1) != 0 ? shared.log_keeps[j] : 0;
    shared.log_kept[threadIdx.x] = sum;
    shared.kept[threadIdx.x] = __expf(sum);
  }
  __syncthreads();
  Sums state[kHeadTiles];
  for_each_sum<kHeadTiles>([&](int tile, int e, int key) {
    if (e % 2 == 1) return;
    const float2 pair = __ldcg(reinterpret_cast<const float2*>(stored + Sums::row(e) * kDeltaHead + key));
    state[tile][e] = pair.x, state[tile][e + 1] = pair.y;
  });
  solve(shared);
  read_chunk(shared.q, shared.k, shared.t, shared.p, shared.kept, state, values, reads);

  __syncthreads();
  for_each_sum<kTiles>([&](int tile, int e, int row) {
    if (e % 4 >= 2) return;
    float squares = reads[tile][e] * reads[tile][e] + reads[tile][e + 2] * reads[tile][e + 2];
    for (int distance = 4; distance < kWarpSize; distance *= 2) squares += shuffle_xor(squares, distance);
    shared.squares[row][warp_index()] = squares;
  });
  __syncthreads();
  for_each_sum<kTiles>([&](int tile, int e, int row) {
    float squares = 0;
    for (const float part : shared.squares[row]) squares += part;
    if (row >= span.rows) return;
    const int value = first_value + Sums::row(e);
    head_outputs(args, span.first_row + row, head)[value] =
        reads[tile][e] * output_scale(squares, args.epsilon) * gains[e % 4 / 2] * silu(factors[tile][e]);
    if (args.journal != nullptr)
      reinterpret_cast<Update*>(args.journal + update_at(shape, span.first_row + row, head))->change[value] =
          values[tile][e];
  });
  if (args.journal != nullptr) note_keys(args, span, shared);
}

constexpr int kWarpValues = 4;

// Grid: (value_heads, kDeltaHead / kWarps / kWarpValues). A lane has four keys of each of its warp's values.
__global__ void __launch_bounds__(kThreads) accept_delta_kernel(const AcceptDeltaArgs args) {
  let_next_kernel_start();
  const DeltaShape& shape = args.shape;
  const Span& span = args.path.span;
  const DeltaArgs layer{.shape = shape, .state = args.state};
  const int first_value = (blockIdx.y * kWarps + warp_index()) * kWarpValues;
  auto* stored = reinterpret_cast<float4*>(head_state(layer, span, blockIdx.x) + first_value * kDeltaHead);
  if (lane_index() == 0) prefetch_run(stored, kWarpValues * kDeltaHead * sizeof(float));
  if (const int row = blockIdx.y * kWarps + warp_index(); lane_index() == 1 && (args.path.rows >> row & 1) != 0)
    prefetch_run(args.journal + update_at(shape, span.first_row + row, blockIdx.x), sizeof(Update));
  wait_for_earlier_kernels();

  float4 state[kWarpValues];
  for (int i = 0; i < kWarpValues; ++i) state[i] = stored[i * kWarpSize + lane_index()];
  const int channel = (blockIdx.x * gridDim.y + blockIdx.y) * kThreads + threadIdx.x;
  int position = span.start;
  for (uint64_t left = args.path.rows; left != 0; left &= left - 1, ++position) {
    const int row = span.first_row + __ffsll(left) - 1;
    const auto& update = *reinterpret_cast<const Update*>(args.journal + update_at(shape, row, blockIdx.x));
    const float4 key = reinterpret_cast<const float4*>(update.key)[lane_index()];
    for (int i = 0; i < kWarpValues; ++i) {
      const float keep = update.keep, change = update.change[first_value + i];
      state[i] = {keep * state[i].x + key.x * change, keep * state[i].y + key.y * change,
                  keep * state[i].z + key.z * change, keep * state[i].w + key.w * change};
    }
    if (channel < shape.channels() && __popcll(left) <= kDeltaHistory)
      past_inputs(layer, span, position)[channel] = args.journal[row * shape.journal_floats() + channel];
  }
  for (int i = 0; i < kWarpValues; ++i) stored[i * kWarpSize + lane_index()] = state[i];
}

}  // namespace

void delta_drafts(const Context& context, const DeltaArgs& args) {
  constexpr int kUsualRows = 32;
  const dim3 blocks(args.shape.value_heads, args.batch.generated_spans, args.journal != nullptr ? 2 : 1);
  if (args.batch.draft_rows - args.batch.draft_spans < kUsualRows) {
    context.launch(delta_draft_kernel<kUsualRows>, {blocks, kThreads, sizeof(DraftShared<kUsualRows>)}, args);
  } else {
    context.launch(delta_draft_kernel<kMaxDraftRows>, {blocks, kThreads, sizeof(DraftShared<kMaxDraftRows>)}, args);
  }
}

void accept_delta(const Context& context, const AcceptDeltaArgs& args) {
  context.launch(accept_delta_kernel, {dim3(args.shape.value_heads, kDeltaHead / kWarps / kWarpValues), kThreads},
                 args);
}

}  // namespace tidepool::cuda
