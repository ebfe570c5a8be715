#include "device/cuda/sampling/drafts.cuh"

#include "device/cuda/attention/kv_pages.cuh"
#include "device/cuda/recall/keep_largest.cuh"
#include "device/cuda/runtime/block_reductions.cuh"

namespace tidepool::cuda {
namespace {

constexpr int kThreads = 256;

// Grid: (bytes of a token / kThreads, kv_heads). A thread takes one byte through all rows, in order.
__global__ void move_tokens(const AcceptRowsArgs args) {
  begin_kernel();
  const KvLayer& kv = args.kv;
  const Span& span = args.path.span;
  const int own = blockIdx.x * kThreads + threadIdx.x;
  if (own >= kv.shape.page_bytes() / kPageTokens) return;
  const auto byte_of = [&](int token) -> std::byte& {
    return page_backing(kv, span.sequence, blockIdx.y, token / kPageTokens)[kv.shape.byte_of(token % kPageTokens, own)];
  };
  int to = span.start;
  for (uint64_t left = args.path.rows; left != 0; left &= left - 1, ++to) {
    if (const int from = span.start + __ffsll(left) - 1; from != to) byte_of(to) = byte_of(from);
  }
}

// Grid: (rows).
__global__ void __launch_bounds__(kSelectThreads) norm_parents(const ParentRowsArgs args) {
  begin_kernel();
  const size_t width = args.width;
  const Row& row = args.batch.rows[blockIdx.x];
  const float* in =
      row.parent >= 0 ? args.in + row.parent * width : args.carried + args.batch.spans[row.span].sequence * width;
  float squares = 0;
  for (int i = threadIdx.x; i < args.width; i += kSelectThreads) squares += in[i] * in[i];
  const float scale = rsqrtf(block_sum<kSelectThreads>(squares) / args.width + args.epsilon);
  for (int i = threadIdx.x; i < args.width; i += kSelectThreads)
    args.out[blockIdx.x * width + i] = in[i] * scale * args.norm[i];
}

// Grid: (rows). Tokens are dealt to the threads. Only the threads with the largest maxima can hold the best tokens.
__global__ void __launch_bounds__(kSelectThreads) find_top_tokens(const TopTokensArgs args) {
  constexpr int kLoads = 16;
  constexpr float kLowest = -1e30F;
  __shared__ int best_threads[kMaxTopTokens];
  begin_kernel();
  const float* logits = args.logits + static_cast<size_t>(blockIdx.x) * args.vocabulary;
  const auto logit = [&](int token) { return token < args.vocabulary ? fmaxf(logits[token], kLowest) : -INFINITY; };
  float peak = logit(threadIdx.x);
  float sum = 0;
  for (int first = threadIdx.x; first < args.vocabulary; first += kLoads * kSelectThreads) {
    float held[kLoads];
    const float earlier = peak;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) peak = fmaxf(peak, held[i] = logit(first + i * kSelectThreads));
    sum *= __expf(earlier - peak);
#pragma unroll
    for (const float value : held) sum += __expf(value - peak);
  }
  const float largest = block_max<kSelectThreads>(peak);
  const float total = largest + __logf(block_sum<kSelectThreads>(sum * __expf(peak - largest)));
  if (threadIdx.x == 0 && args.log_totals != nullptr) args.log_totals[blockIdx.x] = total;

  keep_largest(
      args.count, UINT32_MAX, [&](uint32_t /*least*/, const auto& visit) { visit(threadIdx.x, ordered_key(peak)); },
      [&](int at, int thread) { best_threads[at] = thread; });
  __syncthreads();
  const auto for_each_candidate = [&](uint32_t /*least*/, const auto& visit) {
    const int first = best_threads[threadIdx.x % args.count] + threadIdx.x / args.count * kSelectThreads;
    for (int token = first; token < args.vocabulary; token += kSelectThreads / args.count * kSelectThreads)
      visit(token, ordered_key(logit(token)));
  };
  keep_largest(min(args.count, args.vocabulary), UINT32_MAX, for_each_candidate, [&](int at, int token) {
    args.out[blockIdx.x * args.count + at] = {token, fmaxf(logit(token) - total, -INFINITY)};
  });
}

}  // namespace

void accept_rows(const Context& context, const AcceptRowsArgs& args) {
  const AttentionShape& shape = args.kv.shape;
  const int bytes = shape.page_bytes() / kPageTokens;
  context.launch(move_tokens, {dim3(ceil_div(bytes, kThreads), shape.kv_heads), kThreads}, args);
}

void parent_rows(const Context& context, const ParentRowsArgs& args) {
  context.launch(norm_parents, {dim3(args.batch.row_count), kSelectThreads}, args);
}

void top_tokens(const Context& context, const TopTokensArgs& args) {
  context.launch(find_top_tokens, {dim3(args.rows), kSelectThreads}, args);
}

}  // namespace tidepool::cuda
