#include "device/cuda/attention_tiles.cuh"
#include "device/cuda/kv_pages.cuh"
#include "device/cuda/reuse.cuh"

// Two passes over the keys: the first sums up each query's softmax, and the second shares it out.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kTileLines = 8;  // the columns of an mma; a line is one head of one row

// Grid: (pages / kWarps, kv_heads). A warp takes one page. `sums` is [rows][heads], in doubles so that it needs no
// peak.
template <int kMaxBlocks>
__global__ void __launch_bounds__(kWarps* kWarpSize) weigh_page(const WeighArgs args, double* sums, bool summing) {
  __shared__ double line_sums[kMaxWeighingRows * kMaxGroup];  // in the second pass, their logarithms
  begin_kernel();
  const AttentionShape& shape = args.kv.shape;
  const int group = shape.group();
  const int lines = args.rows * group;
  const auto query_of = [&](int line) { return line / group * shape.heads + blockIdx.y * group + line % group; };
  for (int line = threadIdx.x; line < lines; line += blockDim.x)
    line_sums[line] = summing ? 0 : log2(sums[query_of(line)]);
  __syncthreads();

  const int g = lane_index() / 4, t = lane_index() % 4;
  const int page = blockIdx.x * kWarps + warp_index();
  const int first_token = page * kPageTokens;
  const int blocks = shape.head_size / kKvBlock;
  uint4 keys[kMaxBlocks][2] = {};
  if (first_token < args.tokens) {
    AllTypes::with(shape.key_type, [&](auto type) {
      const PlaneView plane(shape.keys(), page_home(args.kv, args.sequence, blockIdx.y, page));
#pragma unroll
      for (int i = 0; i < 2 * kMaxBlocks; ++i) {
        if (i / 2 < blocks) keys[i / 2][i % 2] = read_octet<decltype(type)::value>(plane, g + i % 2 * 8, i / 2, t);
      }
    });
  }

  float shares[2] = {};  // of tokens g and g + 8
  for (int first = 0; first < lines && first_token < args.tokens; first += kTileLines) {
    const float* query = args.queries + query_of(min(first + g, lines - 1)) * shape.head_size;
    float scores[4] = {};
#pragma unroll
    for (int block = 0; block < kMaxBlocks; ++block) {
      if (block >= blocks) break;
      float values[kOctet];
      load_query_octet(query, block, values);
      const uint4 halves = to_halves(values, kLog2E);
      const uint4 low = keys[block][0], high = keys[block][1];
      mma(scores, {low.x, high.x, low.y, high.y}, halves.x, halves.y);
      mma(scores, {low.z, high.z, low.w, high.w}, halves.z, halves.w);
    }
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const int line = min(first + 2 * t + column, lines - 1);
      const int position = args.tokens - args.rows + line / group;
      const auto score = [&](int side) {
        const int token = first_token + g + 8 * side;
        const bool seen = first + 2 * t + column < lines && token <= position && token >= shape.first_visible(position);
        return seen ? scores[2 * side + column] : -INFINITY;
      };
      float peak = summing ? fmaxf(fmaxf(score(0), score(1)), kNoScore) : static_cast<float>(line_sums[line]);
      for (int distance = 4; distance < kWarpSize; distance *= 2) peak = fmaxf(peak, shuffle_xor(peak, distance));
      const float weights[2] = {fast_exp2(score(0) - peak), fast_exp2(score(1) - peak)};
      shares[0] += weights[0], shares[1] += weights[1];
      if (!summing) continue;
      float sum = weights[0] + weights[1];
      for (int distance = 4; distance < kWarpSize; distance *= 2) sum += shuffle_xor(sum, distance);
      if (g == 0 && sum > 0) atomicAdd(&line_sums[line], sum * exp2(double{peak}));
    }
  }

  if (summing) {
    __syncthreads();
    for (int line = threadIdx.x; line < lines; line += blockDim.x) atomicAdd(&sums[query_of(line)], line_sums[line]);
    return;
  }
  for (int side = 0; side < 2; ++side) {
    const float share = warp_sum<4>(shares[side]);
    if (const int token = first_token + g + 8 * side; t == 0 && token < args.tokens)
      atomicAdd(&args.weights[token], share);
  }
}

}  // namespace

// Attention has reserved far more workspace than this takes.
void weigh_tokens(const Context& context, const WeighArgs& args) {
  auto* sums = context.workspace().data<double>();
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(sums, 0, sizeof(double) * args.rows * args.kv.shape.heads, context.stream()));
  const dim3 blocks(ceil_div(args.tokens, kWarps * kPageTokens), args.kv.shape.kv_heads);
  const auto kernel = args.kv.shape.head_size <= 256 ? weigh_page<256 / kKvBlock> : weigh_page<512 / kKvBlock>;
  for (const bool summing : {true, false}) context.launch(kernel, {blocks, kWarps * kWarpSize}, args, sums, summing);
}

}  // namespace tidepool::cuda
