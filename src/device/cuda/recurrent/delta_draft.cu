#include <algorithm>

#include "device/cuda/recurrent/delta_tiles.cuh"
#include "device/cuda/sampling/drafts.cuh"

// Gated DeltaNet over a draft, as one chunk of delta_prefill.cu in which d_ij is zero unless row j is row i or an
// ancestor of it. No row has a state of its own: the journal keeps k, u and the decay, from which accepting replays.
// Each block runs the code once, so fetching it is what takes the time, and loops stay rolled.
namespace tidepool::cuda {
namespace {

constexpr int kRoles = 3;  // q, k and v
constexpr int kWarps = 4 * kRoles;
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

// Rows past the span's end hold zeros, and none of its own rows sees them.
template <int kRows>
struct DraftShared {
  union {
    struct {
      SharedRows<kRows, kDeltaHead> q, k;
    };
    float reads[kRows][kDeltaHead + 4];
  };
  SharedRows<kRows, kRows> p;
  union {
    float lower[kRows][kRows + 1];
    SharedRows<kRows, kRows> t;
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

// The first of this head's inputs for a role; the gate follows them as a fourth.
__device__ int first_channel(const DeltaShape& shape, int role) {
  const int head = blockIdx.x;
  return (role < 2 ? role * shape.key_heads + shape.key_head(head)
                   : 2 * shape.key_heads + (role - 2) * shape.value_heads + head) *
         kDeltaHead;
}

__device__ Update& own_update(const DeltaArgs& args, int row) {
  return *reinterpret_cast<Update*>(args.journal + update_at(args.shape, row, blockIdx.x));
}

// Brings the rows' inputs into L1 all at once, where the loops below find them one by one.
__device__ void touch_inputs(const DeltaArgs& args, const Span& span) {
  constexpr int kRowLines = (kRoles + 1) * kDeltaHead / kWarpSize;
  const int line = threadIdx.x % kRowLines;
  const int channel = first_channel(args.shape, line / 4) + line % 4 * kWarpSize;
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x) / kRowLines - kDeltaHistory; row < span.rows;
       row += kThreads / kRowLines) {
    if (row >= 0)
      prefetch_to_l1(row_inputs(args, span.first_row + row) + channel);
    else if (line / 4 < kRoles)
      prefetch_to_l1(past_inputs(args, span, span.start + row) + channel);
  }
}

// A warp keeps to one role. Unit vectors go to shared memory, and the values wait in the place of the outputs.
template <int kRows>
__device__ void convolve_rows(const DeltaArgs& args, const Span& span, const float4 (&taps)[4],
                              DraftShared<kRows>& shared) {
  const int role = warp_index() % kRoles;
  const int channel = first_channel(args.shape, role) + 4 * lane_index();
  auto& units = role == 0 ? shared.q : shared.k;
#pragma unroll 1
  for (int row = warp_index() / kRoles; row < kRows; row += kWarps / kRoles) {
    uint2& unit = reinterpret_cast<uint2*>(units.at[row])[lane_index()];
    if (row >= span.rows) {
      if (role < 2) unit = {};
      continue;
    }
    float inputs[4][kTaps];
    float4 four;
    for (int tap = 0; tap < kTaps; ++tap) {
      four = __ldca(reinterpret_cast<const float4*>(shared.inputs[row][tap] + channel));
      inputs[0][tap] = four.x, inputs[1][tap] = four.y, inputs[2][tap] = four.z, inputs[3][tap] = four.w;
    }
    const int index = span.first_row + row;
    if (args.journal != nullptr)
      *reinterpret_cast<float4*>(args.journal + index * args.shape.journal_floats() + channel) = four;
    const float4 x{convolve(taps[0], inputs[0]), convolve(taps[1], inputs[1]), convolve(taps[2], inputs[2]),
                   convolve(taps[3], inputs[3])};
    if (role == 2) {
      reinterpret_cast<float4*>(head_outputs(args, index, blockIdx.x))[lane_index()] = x;
      continue;
    }
    const float squares = warp_sum(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w);
    const float scale = role == 1 ? key_scale(squares) : query_scale(squares);
    const half2 low = __floats2half2_rn(x.x * scale, x.y * scale), high = __floats2half2_rn(x.z * scale, x.w * scale);
    unit = {as_bits(low), as_bits(high)};
    if (role == 1 && args.journal != nullptr)
      reinterpret_cast<float4*>(own_update(args, index).key)[lane_index()] = {__low2float(low), __high2float(low),
                                                                              __low2float(high), __high2float(high)};
  }
}

// By the first kRows threads.
template <int kRows>
__device__ void add_up_decay(DraftShared<kRows>& shared) {
  float sum = 0;
  const uint64_t seen = shared.seen[threadIdx.x];
#pragma unroll 8
  for (int j = 0; j < kRows; ++j) sum += (seen >> j & 1) != 0 ? shared.log_keeps[j] : 0;
  shared.log_kept[threadIdx.x] = sum;
  shared.kept[threadIdx.x] = __expf(sum);
}

// Finds P, and the system whose solution is T, by the warps that have no state to load.
template <int kRows>
__device__ void multiply_rows(DraftShared<kRows>& shared) {
  constexpr int kTiles = kRows / kTile;
#pragma unroll 1
  for (int tile = warp_index() - kHeadTiles; tile < kTiles * kTiles; tile += kWarps - kHeadTiles) {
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
}

// Forward substitution in f32, with T's rows across a warp's lanes and its columns across the warps.
template <int kRows>
__device__ void solve(int rows, DraftShared<kRows>& shared) {
  constexpr int kLaneRows = kRows / kWarpSize;
  constexpr int kColumns = ceil_div(kRows, kWarps);
  const auto each = [](const auto& visit) {
#pragma unroll
    for (int n = 0; n < kColumns * kLaneRows; ++n)
      visit(n / kLaneRows, n % kLaneRows, n % kLaneRows * kWarpSize + lane_index(),
            n / kLaneRows * kWarps + warp_index());
  };
  float t[kColumns][kLaneRows];
  each([&](int c, int r, int i, int j) { t[c][r] = i == j ? shared.rates[i] : 0; });
#pragma unroll 2
  for (int m = 0; m < rows - 1; ++m) {
    float known[kColumns];
#pragma unroll
    for (int c = 0; c < kColumns; ++c) known[c] = shuffle(m < kWarpSize ? t[c][0] : t[c][kLaneRows - 1], m % kWarpSize);
    each([&](int c, int r, int i, int /*j*/) { t[c][r] -= (i > m ? shared.lower[i][m] : 0) * known[c]; });
  }
  __syncthreads();
  each([&](int c, int r, int i, int j) {
    if (j < kRows) shared.t.at[i][j] = __float2half(t[c][r]);
  });
}

// Rounds a warp's part of the state, times `factor`. Returns the lane's largest magnitude before that.
__device__ float load_state(const float* stored, float factor, uint32_t (&state)[kHeadTiles][4]) {
  float largest = 0;
  for_each_sum<kHeadTiles>([&](int tile, int e, int key) {
    if (e % 2 == 1) return;
    const float2 pair = __ldcg(reinterpret_cast<const float2*>(stored + Sums::row(e) * kDeltaHead + key));
    largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    state[tile][e / 2] = pack_halves(pair.x * factor, pair.y * factor);
  });
  return largest;
}

// A warp to a row.
template <int kRows>
__device__ void gate_rows(const DeltaArgs& args, const Span& span, const float4& gain,
                          const DraftShared<kRows>& shared) {
#pragma unroll 1
  for (int row = warp_index(); row < span.rows; row += kWarps) {
    const float* gates = row_inputs(args, span.first_row + row) + first_channel(args.shape, kRoles);
    const float4 z = __ldca(reinterpret_cast<const float4*>(gates) + lane_index());
    const float4 x = reinterpret_cast<const float4*>(shared.reads[row])[lane_index()];
    const float scale = output_scale(warp_sum(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w), args.epsilon);
    reinterpret_cast<float4*>(head_outputs(args, span.first_row + row, blockIdx.x))[lane_index()] = {
        x.x * scale * gain.x * silu(z.x), x.y * scale * gain.y * silu(z.y), x.z * scale * gain.z * silu(z.z),
        x.w * scale * gain.w * silu(z.w)};
  }
}

// Grid: (value_heads, generated spans). Each of the first kHeadTiles warps has 16 values of the state.
template <int kRows>
__global__ void __maxnreg__(kRows > kWarpSize ? 168 : 88) delta_draft_kernel(const __grid_constant__ DeltaArgs args) {
  constexpr int kTiles = kRows / kTile;
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<DraftShared<kRows>*>(memory);
  let_next_kernel_start();
  const Span span = args.batch.spans[blockIdx.y];
  if (span.kind != SpanKind::draft) return wait_for_earlier_kernels();

  const bool has_state = warp_index() < kHeadTiles;
  const int first_value = warp_index() % kHeadTiles * kTile;
  const float* stored = head_state(args, span, blockIdx.x) + first_value * kDeltaHead;
  if (lane_index() == 0 && has_state) prefetch_run(stored, kTile * kDeltaHead * sizeof(float));
  float4 taps[4];
  for (int i = 0; i < 4; ++i)
    taps[i] = conv_taps(args, first_channel(args.shape, warp_index() % kRoles) + 4 * lane_index() + i);
  const DeltaGates gates(args, blockIdx.x);
  if (threadIdx.x < kRows) find_ancestors(args, span, shared);
  wait_for_earlier_kernels();

  touch_inputs(args, span);
  if (threadIdx.x < kRows) {
    const float* own = shared.inputs[threadIdx.x][kTaps - 1];
    const float log_keep = shared.log_keeps[threadIdx.x] = fmaxf(gates.log_keep(own), kLeastLogKeep);
    shared.rates[threadIdx.x] = gates.rate(own);
    if (args.journal != nullptr && threadIdx.x < span.rows)
      own_update(args, span.first_row + threadIdx.x).keep = __expf(log_keep);
  }
  __syncthreads();
  if (threadIdx.x < kRows) add_up_decay(shared);
  convolve_rows(args, span, taps, shared);
  __syncthreads();

  uint32_t state[kHeadTiles][4];
  Sums values[kTiles], reads[kTiles];
  const float4 gain = reinterpret_cast<const float4*>(args.norm)[lane_index()];
  float scale = 1;
  if (has_state) {
    const float largest = load_state(stored, 1, state);
    const float* waiting = head_outputs(args, span.first_row, blockIdx.x) + first_value;
    for_each_sum<kTiles>([&](int tile, int e, int row) {
      values[tile][e] = row < span.rows ? __ldcg(waiting + row * args.shape.outputs() + Sums::row(e)) : 0;
    });
    scale = chunk_scale(fmaxf(largest, largest_of(values)));
    if (scale != 1) load_state(stored, half_scale_inverse(scale), state), multiply(values, half_scale_inverse(scale));
  } else {
    multiply_rows(shared);
  }
  __syncthreads();
  solve(span.rows, shared);
  __syncthreads();

  const auto state_tile = [&](int depth, uint32_t(&a)[4]) {
    for (int i = 0; i < 4; ++i) a[i] = state[depth][i];
  };
  if (has_state) read_chunk(shared.q, shared.k, shared.t, shared.p, shared.kept, state_tile, values, reads);
  __syncthreads();
  if (has_state) {
    float* changes = args.journal != nullptr ? own_update(args, span.first_row).change + first_value : nullptr;
    const int stride = args.shape.journal_floats();
    const int noted = args.journal != nullptr ? span.rows : 0;
    for_each_sum<kTiles>([&](int tile, int e, int row) {
      shared.reads[row][first_value + Sums::row(e)] = reads[tile][e] * scale;
      if (row < noted) changes[row * stride + Sums::row(e)] = values[tile][e] * scale;
    });
  }
  __syncthreads();
  gate_rows(args, span, gain, shared);
}

constexpr int kAcceptWarps = 8;
constexpr int kWarpValues = 4;

struct LayerGroup {
  static constexpr size_t kMost = 64;
  AcceptDeltaArgs::Layer layers[kMost];
};

// Grid: (value_heads, kDeltaHead / kAcceptWarps / kWarpValues, layers). A lane has four keys of each of its warp's
// values.
__global__ void __launch_bounds__(kAcceptWarps* kWarpSize)
    accept_delta_kernel(const AcceptDeltaArgs args, const __grid_constant__ LayerGroup group) {
  let_next_kernel_start();
  const DeltaShape& shape = args.shape;
  const Span& span = args.path.span;
  const DeltaArgs layer{.shape = shape, .state = group.layers[blockIdx.z].state};
  const float* journal = group.layers[blockIdx.z].journal;
  const int first_value = (blockIdx.y * kAcceptWarps + warp_index()) * kWarpValues;
  auto* stored = reinterpret_cast<float4*>(head_state(layer, span, blockIdx.x) + first_value * kDeltaHead);
  if (lane_index() == 0) prefetch_run(stored, kWarpValues * kDeltaHead * sizeof(float));
  if (const int row = blockIdx.y * kAcceptWarps + warp_index(); lane_index() == 1 && (args.path.rows >> row & 1) != 0)
    prefetch_run(journal + update_at(shape, span.first_row + row, blockIdx.x), sizeof(Update));
  wait_for_earlier_kernels();

  float4 state[kWarpValues];
  for (int i = 0; i < kWarpValues; ++i) state[i] = stored[i * kWarpSize + lane_index()];
  const int channel = (blockIdx.x * gridDim.y + blockIdx.y) * blockDim.x + threadIdx.x;
  int position = span.start;
  for (uint64_t left = args.path.rows; left != 0; left &= left - 1, ++position) {
    const int row = span.first_row + __ffsll(left) - 1;
    const auto& update = *reinterpret_cast<const Update*>(journal + update_at(shape, row, blockIdx.x));
    const float4 key = reinterpret_cast<const float4*>(update.key)[lane_index()];
    for (int i = 0; i < kWarpValues; ++i) {
      const float keep = update.keep, change = update.change[first_value + i];
      state[i] = {keep * state[i].x + key.x * change, keep * state[i].y + key.y * change,
                  keep * state[i].z + key.z * change, keep * state[i].w + key.w * change};
    }
    if (channel < shape.channels() && __popcll(left) <= kDeltaHistory)
      past_inputs(layer, span, position)[channel] = journal[row * shape.journal_floats() + channel];
  }
  for (int i = 0; i < kWarpValues; ++i) stored[i * kWarpSize + lane_index()] = state[i];
}

}  // namespace

void delta_drafts(const Context& context, const DeltaArgs& args) {
  constexpr int kUsualRows = 32;
  const dim3 blocks(args.shape.value_heads, args.batch.generated_spans);
  if (args.batch.draft_rows - args.batch.draft_spans < kUsualRows) {
    context.launch(delta_draft_kernel<kUsualRows>, {blocks, kThreads, sizeof(DraftShared<kUsualRows>)}, args);
  } else {
    context.launch(delta_draft_kernel<kMaxDraftRows>, {blocks, kThreads, sizeof(DraftShared<kMaxDraftRows>)}, args);
  }
}

void accept_delta(const Context& context, const AcceptDeltaArgs& args) {
  for (size_t first = 0; first < args.layers.size(); first += LayerGroup::kMost) {
    const size_t count = std::min(args.layers.size() - first, LayerGroup::kMost);
    LayerGroup group{};
    std::copy_n(&args.layers[first], count, group.layers);
    const dim3 blocks(args.shape.value_heads, kDeltaHead / kAcceptWarps / kWarpValues, count);
    context.launch(accept_delta_kernel, {blocks, kAcceptWarps * kWarpSize}, args, group);
  }
}

}  // namespace tidepool::cuda
