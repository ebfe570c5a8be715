#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "base/half.h"
#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/ops.h"

namespace tidepool::cpu {
namespace {

TokenBlock::Place place_of(const KvLayer& kv, int source, int kv_head) {
  return {page_in_chunk(kv, source / kChunkTokens, kv_head, source / kPageTokens), source % kPageTokens};
}

template <typename A, typename B>
float dot(const A* a, const B* b, int size) {
  return std::inner_product(a, a + size, b, 0.0F, std::plus(),
                            [](A x, B y) { return static_cast<float>(x) * static_cast<float>(y); });
}

void summarize_chunk(CpuIsa isa, const SummarizeArgs& args, int id, int kv_head) {
  const AttentionShape& shape = args.kv.shape;
  std::array<float, kMaxHeadSize> sum{};
  for (int first = 0; first < kChunkTokens; first += kBlockTokens) {
    TokenBlock block{};
    for (int t = 0; t < kBlockTokens; ++t) block.places[t] = place_of(args.kv, id * kChunkTokens + first + t, kv_head);
    WideBlock wide;
    TIDEPOOL_KERNEL(isa, widen_block)(shape, block, wide);
    for (const auto& key : wide.keys) {
      for (int i = 0; i < shape.head_size; ++i) sum[i] += key[i];
    }
  }
  const float length = std::sqrt(dot(sum.data(), sum.data(), shape.head_size));
  const size_t at = (static_cast<size_t>(id) * shape.kv_heads + kv_head) * shape.head_size;
  for (int i = 0; i < shape.head_size && args.means != nullptr; ++i)
    args.means[at + i] = float_to_f16(sum[i] / kChunkTokens);
  for (int i = 0; i < shape.head_size && args.summaries != nullptr; ++i)
    args.summaries[at + i] = static_cast<int8_t>(length > 0 ? std::lrint(sum[i] / length * 127) : 0);
}

void read_block(CpuIsa isa, const ReadRowsArgs& args, int first_row, int kv_head) {
  const AttentionShape& shape = args.kv.shape;
  const int size = shape.head_size;
  const int rows = std::min(kBlockTokens, args.rows - first_row);
  TokenBlock block{};
  for (int t = 0; t < rows; ++t) block.places[t] = place_of(args.kv, args.sources[first_row + t], kv_head);
  WideBlock wide;
  TIDEPOOL_KERNEL(isa, widen_block)(shape, block, wide);
  for (int t = 0; t < rows; ++t) {
    float* row = args.out + static_cast<size_t>(first_row + t) * 2 * shape.kv_heads * size;
    TIDEPOOL_KERNEL(isa, rotate_back)(size, wide.keys[t]);
    if (shape.rotates_values()) TIDEPOOL_KERNEL(isa, rotate_back)(size, wide.values[t]);
    for (int i = 0; i < size && args.key_offset != nullptr; ++i) wide.keys[t][i] += args.key_offset[kv_head * size + i];
    std::copy_n(wide.keys[t], size, row + kv_head * size);
    std::copy_n(wide.values[t], size, row + (shape.kv_heads + kv_head) * size);
  }
}

}  // namespace

void summarize(Context& context, const SummarizeArgs& args) {
  const AttentionShape& shape = args.kv.shape;
  const size_t row_size = static_cast<size_t>(shape.heads) * shape.head_size;
  for (const Span& span : std::span(args.batch.spans, args.batch.generated_spans + args.batch.prompts.size())) {
    if (span.kind == SpanKind::draft) continue;
    if (args.last_queries != nullptr) {
      std::copy_n(args.queries + (span.first_row + span.rows - 1) * row_size, row_size,
                  args.last_queries + span.sequence * row_size);
    }
    const int first = span.start / kChunkTokens;
    const int filled = (span.start + span.rows) / kChunkTokens - first;
    if (filled == 0) continue;
    context.threads.for_each(filled * shape.kv_heads, [&](int task, int /*thread*/) {
      const int id = chunk_id(args.kv, span.sequence, (first + task / shape.kv_heads) * kChunkPages);
      summarize_chunk(context.isa, args, id, task % shape.kv_heads);
    });
  }
}

void score_chunks(Context& context, const ScoreChunksArgs& args) {
  const AttentionShape& shape = args.kv.shape;
  const int size = shape.head_size;
  const float* queries = args.last_queries + static_cast<size_t>(args.sequence) * shape.heads * size;
  context.threads.for_each(args.chunks, [&](int chunk, int /*thread*/) {
    const size_t id = chunk_id(args.kv, args.sequence, chunk * kChunkPages);
    float best = -1;
    for (int head = 0; head < shape.heads; ++head) {
      const float* query = queries + head * size;
      const int8_t* summary = args.summaries + (id * shape.kv_heads + head / shape.group()) * size;
      const float lengths = std::sqrt(dot(query, query, size)) * std::sqrt(dot(summary, summary, size));
      best = std::max(best, lengths > 0 ? dot(query, summary, size) / lengths : 0);
    }
    args.scores[chunk] = args.accumulate ? args.scores[chunk] + best : best;
  });
}

void read_rows(Context& context, const ReadRowsArgs& args) {
  const int kv_heads = args.kv.shape.kv_heads;
  context.threads.for_each(ceil_div(args.rows, kBlockTokens) * kv_heads, [&](int task, int /*thread*/) {
    read_block(context.isa, args, task / kv_heads * kBlockTokens, task % kv_heads);
  });
}

// The first pass sums up each query's softmax, and the second shares it out.
void weigh_tokens(Context& context, const WeighArgs& args) {
  const AttentionShape& shape = args.kv.shape;
  const int tile_rows = kMaxTileQueries / shape.group();
  const int tiles = ceil_div(args.rows, tile_rows) * shape.kv_heads;
  const int blocks = ceil_div(args.tokens, kBlockTokens);
  auto* log_sums = context.workspace.data<float>();  // [tile][kMaxTileQueries]
  std::fill_n(log_sums, tiles * kMaxTileQueries, Softmax::kEmpty);

  const auto weigh = [&](int tile, int index, float* shares) {
    const int kv_head = tile % shape.kv_heads;
    const int first_row = tile / shape.kv_heads * tile_rows;
    const int count = std::min(tile_rows, args.rows - first_row) * shape.group();
    std::array<Query, kMaxTileQueries> queries{};
    for (int q = 0; q < count; ++q) {
      const int row = first_row + q / shape.group();
      const int position = args.tokens - args.rows + row;
      const size_t head = row * shape.heads + kv_head * shape.group() + q % shape.group();
      queries[q] = {args.queries + head * shape.head_size, shape.first_visible(position), position};
    }
    TokenBlock block{.first_position = index * kBlockTokens};
    for (int at = block.first_position; at < std::min(block.first_position + kBlockTokens, args.tokens); ++at)
      block.places[at % kBlockTokens] = {page_backing(args.kv, args.sequence, kv_head, at / kPageTokens),
                                         at % kPageTokens};
    const auto kernel = TIDEPOOL_KERNEL(context.isa, weigh_block);
    kernel(shape, block, queries.data(), count, log_sums + tile * kMaxTileQueries, shares);
  };
  context.threads.for_each(tiles, [&](int tile, int /*thread*/) {
    for (int index = 0; index < blocks; ++index) weigh(tile, index, nullptr);
  });
  context.threads.for_each(blocks, [&](int index, int /*thread*/) {
    std::array<float, kBlockTokens> shares{};
    for (int tile = 0; tile < tiles; ++tile) weigh(tile, index, shares.data());
    for (int at = index * kBlockTokens; at < std::min((index + 1) * kBlockTokens, args.tokens); ++at)
      args.weights[at] += shares[at % kBlockTokens];
  });
}

}  // namespace tidepool::cpu
