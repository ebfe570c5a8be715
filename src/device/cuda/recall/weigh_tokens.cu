#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/attention/tiles.cuh"
#include "device/cuda/recall/reuse.cuh"

// Two passes over the keys: the first sums up each query's softmax, and the second shares it out. A line is one head of
// one row. With g = lane / 4 and t = lane % 4, a lane scores every eighth token from g for lines 2 t and 2 t + 1 of a
// tile.
namespace tidepool::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileLines = 8;  // the columns of an mma
constexpr int kMaxLines = kMaxWeighingRows * kMaxGroup;

__device__ int line_count(const WeighArgs& args) { return args.rows * args.kv.shape.group(); }

__device__ int query_of(const WeighArgs& args, int line) {
  const AttentionShape& shape = args.kv.shape;
  return line / shape.group() * shape.heads + blockIdx.y * shape.group() + line % shape.group();
}

// The keys of a warp, in registers. Short heads come several pages at a time, which share the reading of the queries.
template <int kSize>
class WarpKeys {
 public:
  static constexpr int kPages = ceil_div(256, kSize);
  static constexpr int kOwnTokens = 2 * kPages;
  static constexpr int kBlockTokens = kWarps * kPages * kPageTokens;

  __device__ explicit WarpKeys(const WeighArgs& args) : args_(args) {
    AllTypes::with(args.kv.shape.key_type, [&](auto type) {
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        const int page = min(token(i), args.tokens - 1) / kPageTokens;
        const PlaneView plane(args.kv.shape.keys(), page_backing(args.kv, args.sequence, blockIdx.y, page));
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          keys_[i][block] = read_octet<decltype(type)::value>(plane, token(i) % kPageTokens, block, lane_index() % 4);
      }
    });
  }

  __device__ static int token(int i) {
    return blockIdx.x * kBlockTokens + warp_index() * kPages * kPageTokens + 8 * i + lane_index() / 4;
  }

  // Calls visit(line, scores) for the lane's two lines of each tile. A token that a line does not see has no score, and
  // the lines that fill up the last tile see none.
  template <typename Visit>
  __device__ void for_each_line(const Visit& visit) const {
    const AttentionShape& shape = args_.kv.shape;
    const int lines = line_count(args_);
    for (int first = 0; first < lines; first += kTileLines) {
      float products[kPages][4] = {};
      multiply(args_.queries + query_of(args_, min(first + lane_index() / 4, lines - 1)) * kSize, products);
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const int line = first + lane_index() % 4 * 2 + column;
        const int position = args_.tokens - args_.rows + line / shape.group();
        float scores[kOwnTokens];
#pragma unroll
        for (int i = 0; i < kOwnTokens; ++i) {
          const bool seen = line < lines && token(i) <= position && token(i) >= shape.first_visible(position);
          scores[i] = seen ? products[i / 2][i % 2 * 2 + column] : -INFINITY;
        }
        visit(line, scores);
      }
    }
  }

 private:
  static constexpr int kBlocks = kSize / kKvBlock;

  __device__ void multiply(const float* query, float (&products)[kPages][4]) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float values[kOctet];
      load_query_octet(query, block, values);
      const uint4 halves = to_halves(values, kLog2E);
#pragma unroll
      for (int page = 0; page < kPages; ++page) {
        const uint4 low = keys_[2 * page][block], high = keys_[2 * page + 1][block];
        mma(products[page], {low.x, high.x, low.y, high.y}, halves.x, halves.y);
        mma(products[page], {low.z, high.z, low.w, high.w}, halves.z, halves.w);
      }
    }
  }

  const WeighArgs& args_;
  uint4 keys_[kOwnTokens][kBlocks];
};

// Grid: (tokens / kBlockTokens, kv_heads). `sums` is [rows][heads], in doubles so that it needs no peak.
template <int kSize>
__global__ void __launch_bounds__(kThreads) sum_softmaxes(const __grid_constant__ WeighArgs args, double* sums) {
  __shared__ float masses[kWarps][kMaxLines];  // as logarithms
  begin_kernel();
  WarpKeys<kSize>(args).for_each_line([&](int line, const auto& scores) {
    float peak = kNoScore, sum = 0;
#pragma unroll
    for (const float score : scores) peak = fmaxf(peak, score);
    for (int distance = 4; distance < kWarpSize; distance *= 2) peak = fmaxf(peak, shuffle_xor(peak, distance));
#pragma unroll
    for (const float score : scores) sum += fast_exp2(score - peak);
    for (int distance = 4; distance < kWarpSize; distance *= 2) sum += shuffle_xor(sum, distance);
    if (lane_index() < 4) masses[warp_index()][line] = peak + fast_log2(sum);
  });
  __syncthreads();
  for (int line = threadIdx.x; line < line_count(args); line += kThreads) {
    float peak = kNoScore, sum = 0;
    for (const auto& of_warp : masses) peak = fmaxf(peak, of_warp[line]);
    for (const auto& of_warp : masses) sum += fast_exp2(of_warp[line] - peak);
    atomicAdd(&sums[query_of(args, line)], sum * exp2(double{peak}));
  }
}

// Grid: (tokens / kBlockTokens, kv_heads). Adds each token's share of every line's softmax to its weight.
template <int kSize>
__global__ void __launch_bounds__(kThreads) share_out(const __grid_constant__ WeighArgs args, const double* sums) {
  using Keys = WarpKeys<kSize>;
  __shared__ float totals[kMaxLines];  // as logarithms
  begin_kernel();
  for (int line = threadIdx.x; line < round_up(line_count(args), kTileLines); line += kThreads)
    totals[line] = line < line_count(args) ? static_cast<float>(log2(sums[query_of(args, line)])) : 0;
  __syncthreads();
  float shares[Keys::kOwnTokens] = {};
  Keys(args).for_each_line([&](int line, const auto& scores) {
#pragma unroll
    for (int i = 0; i < Keys::kOwnTokens; ++i) shares[i] += fast_exp2(scores[i] - totals[line]);
  });
#pragma unroll
  for (int i = 0; i < Keys::kOwnTokens; ++i) {
    const float share = warp_sum<4>(shares[i]);
    if (lane_index() % 4 == 0 && Keys::token(i) < args.tokens) atomicAdd(&args.weights[Keys::token(i)], share);
  }
}

}  // namespace

// Attention has reserved far more workspace than this takes.
void weigh_tokens(const Context& context, const WeighArgs& args) {
  auto* sums = context.workspace().data<double>();
  TIDEPOOL_CUDA_CHECK(cudaMemsetAsync(sums, 0, sizeof(double) * args.rows * args.kv.shape.heads, context.stream()));
  with_head_size(args.kv.shape.head_size, [&](auto size) {
    const Grid grid{dim3(ceil_div(args.tokens, WarpKeys<size()>::kBlockTokens), args.kv.shape.kv_heads), kThreads};
    context.launch(sum_softmaxes<size()>, grid, args, sums);
    context.launch(share_out<size()>, grid, args, sums);
  });
}

}  // namespace tidepool::cuda
