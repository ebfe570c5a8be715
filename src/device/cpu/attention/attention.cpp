#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/ops.h"

// A query's keys are cut into segments, and those into blocks, at fixed places. Blocks add up within a segment and
// segments merge in order. Prompt rows share blocks and generated rows spread segments over threads, with equal bits.
namespace tidepool::cpu {
namespace {

constexpr int kBlockPages = kBlockTokens / kPageTokens;
constexpr int kFewestTileRows = 8;  // below this, decoding the keys again costs more than a thread gains
constexpr int kSegmentBlocks = 16;
constexpr int kSegmentTokens = kSegmentBlocks * kBlockTokens;

void clear(Softmax& softmax, int size) {
  std::fill_n(softmax.weighted, size, 0.0F);
  softmax.max = Softmax::kEmpty;
  softmax.sum = 0;
}

Query query_of(const AttendArgs& args, int row, int head, int last_visible) {
  const AttentionShape& shape = args.kv.shape;
  return {args.queries + (static_cast<size_t>(row) * shape.heads + head) * shape.head_size,
          shape.first_visible(args.batch.rows[row].position), last_visible};
}

// The tokens that a row reads in one KV head, numbered as if its pages were contiguous and its ancestors a chain.
// Unless pages were left out of the choice, a token's number is its position.
class TokenSource {
 public:
  TokenSource(const AttendArgs& args, int row, int kv_head)
      : kv_(args.kv), span_(args.batch.spans[args.batch.rows[row].span]), kv_head_(kv_head) {
    const int position = args.batch.rows[row].position;
    first_ = kv_.shape.first_visible(position);
    if (span_.kind == SpanKind::draft) {
      for (int r = row; r >= 0; r = args.batch.rows[r].parent) {
        path_[args.batch.rows[r].position - span_.start] = r - span_.first_row;
      }
    }
    if (span_.kind != SpanKind::prompt && args.choice.capacity > 0) {
      const size_t list = static_cast<size_t>(row) * kv_.shape.kv_heads + kv_head;
      addresses_ = args.choice.addresses + list * args.choice.capacity;
      log_weights_ = args.choice.log_weights + list * args.choice.capacity;
      first_listed_ = first_ / kPageTokens;
      const int last_page = (span_.start + row - span_.first_row) / kPageTokens;
      skipped_ = (last_page + 1 - first_listed_ - args.choice.counts[list]) * kPageTokens;
    }
    last_ = position - skipped_;
  }

  int last() const { return last_; }
  void reach_back_to(int first) { first_ = first; }
  // Unless this is null, only the chunks that it marks are read.
  void keep_only(const uint8_t* chunks) { kept_ = chunks; }

  void attend_segment(CpuIsa isa, int segment, std::span<const Query> queries, Softmax* softmaxes) const {
    for (size_t q = 0; q < queries.size(); ++q) clear(softmaxes[q], kv_.shape.head_size);
    const int end = std::min(last_ / kBlockTokens + 1, (segment + 1) * kSegmentBlocks);
    for (int b = std::max(first_ / kBlockTokens, segment * kSegmentBlocks); b < end; ++b) {
      if (kept_ != nullptr && kept_[b * kBlockTokens / kChunkTokens] == 0) continue;
      TIDEPOOL_KERNEL(isa, attend_block)
      (kv_.shape, block(b), queries.data(), static_cast<int>(queries.size()), softmaxes);
    }
  }

 private:
  const std::byte* page(int number) const {
    return addresses_ != nullptr ? addresses_[number - first_listed_]
                                 : page_backing(kv_, span_.sequence, kv_head_, number);
  }

  TokenBlock block(int index) const {
    TokenBlock result{.first_position = index * kBlockTokens};
    for (int p = index * kBlockPages; p < (index + 1) * kBlockPages; ++p) {
      const int begin = std::max(first_, p * kPageTokens);
      const int end = std::min(last_ + 1, (p + 1) * kPageTokens);
      const std::byte* data = begin < end ? page(p) : nullptr;
      if (data != nullptr && log_weights_ != nullptr)
        result.log_weights[p % kBlockPages] = log_weights_[p - first_listed_];
      if (p + kBlockPages <= last_ / kPageTokens) result.next_pages[p % kBlockPages] = page(p + kBlockPages);
      for (int t = begin; t < end; ++t) {
        const int depth = t + skipped_ - span_.start;
        const bool moved = span_.kind == SpanKind::draft && depth >= 0;
        const int stored = moved ? t - depth + path_[depth] : t;
        result.places[t % kBlockTokens] = {moved ? page(stored / kPageTokens) : data, stored % kPageTokens};
      }
    }
    return result;
  }

  const KvLayer& kv_;
  const Span& span_;
  int kv_head_;
  int first_ = 0;
  int last_ = 0;
  const std::byte* const* addresses_ = nullptr;
  const float* log_weights_ = nullptr;
  const uint8_t* kept_ = nullptr;
  int first_listed_ = 0;
  int skipped_ = 0;                        // tokens that the choice leaves out
  std::array<int, kMaxDraftRows> path_{};  // the span's row at each depth
};

void count_unread(const AttendArgs& args, int row, int head, const Softmax& total) {
  const float unread = args.choice.unread[row * args.kv.shape.heads + head];
  if (unread == kNotMeasured) return;
  UnreadTotals& totals = args.unread_totals[args.batch.spans[args.batch.rows[row].span].sequence];
  ++totals.heads;
  totals.units += std::lrint(std::fmin(std::exp(unread - total.max) / total.sum, 1.0F) * UnreadTotals::kUnits);
}

void attend_generated_row(Context& context, const AttendArgs& args, int row) {
  const AttentionShape& shape = args.kv.shape;
  const int group = shape.group();
  const int first = shape.first_visible(args.batch.rows[row].position) / kSegmentTokens;
  const int segments = TokenSource(args, row, 0).last() / kSegmentTokens + 1 - first;  // alike in all KV heads
  auto* parts = context.workspace.data<Softmax>();                                     // [segments][heads]

  context.threads.for_each(segments * shape.kv_heads, [&](int task, int /*thread*/) {
    const int kv_head = task % shape.kv_heads;
    const TokenSource source(args, row, kv_head);
    std::array<Query, kMaxGroup> queries{};
    for (int g = 0; g < group; ++g) queries[g] = query_of(args, row, kv_head * group + g, source.last());
    source.attend_segment(context.isa, first + task / shape.kv_heads, std::span(queries).first(group),
                          parts + task * group);
  });
  for (int head = 0; head < shape.heads; ++head) {
    Softmax total;
    clear(total, shape.head_size);
    for (int s = 0; s < segments; ++s)
      TIDEPOOL_KERNEL(context.isa, merge_softmax)(total, parts[s * shape.heads + head], shape.head_size);
    TIDEPOOL_KERNEL(context.isa, write_result)(args, row, head, total);
    if (args.choice.unread != nullptr) count_unread(args, row, head, total);
  }
}

void attend_prompt_tile(Context& context, const AttendArgs& args, int first_row, int rows, int kv_head,
                        const uint8_t* kept, int thread) {
  const AttentionShape& shape = args.kv.shape;
  const int group = shape.group();
  const int count = rows * group;
  Softmax* totals = context.workspace.data<Softmax>() + thread * 2 * kMaxTileQueries;
  Softmax* parts = totals + kMaxTileQueries;
  std::array<Query, kMaxTileQueries> queries{};
  for (int q = 0; q < count; ++q) {
    const int row = first_row + q / group;
    queries[q] = query_of(args, row, kv_head * group + q % group, args.batch.rows[row].position);
    clear(totals[q], shape.head_size);
  }
  TokenSource source(args, first_row + rows - 1, kv_head);
  source.reach_back_to(queries[0].first_visible);
  source.keep_only(kept);
  for (int s = queries[0].first_visible / kSegmentTokens; s <= source.last() / kSegmentTokens; ++s) {
    source.attend_segment(context.isa, s, std::span(queries).first(count), parts);
    for (int q = 0; q < count; ++q) TIDEPOOL_KERNEL(context.isa, merge_softmax)(totals[q], parts[q], shape.head_size);
  }
  for (int q = 0; q < count; ++q)
    TIDEPOOL_KERNEL(context.isa, write_result)(args, first_row + q / group, kv_head * group + q % group, totals[q]);
}

// `kept` is null, or that of the one query block which these rows are.
void attend_prompt_rows(Context& context, const AttendArgs& args, int first_row, int rows, const uint8_t* kept) {
  const int kv_heads = args.kv.shape.kv_heads;
  const int least_tiles = ceil_div(rows, kMaxTileQueries / args.kv.shape.group());
  const int sharing = context.threads.size() / std::gcd(context.threads.size(), kv_heads);  // tiles that keep all busy
  const int tiles = std::min(round_up(least_tiles, sharing), std::max(least_tiles, rows / kFewestTileRows));
  context.threads.for_each(tiles * kv_heads, [&](int task, int thread) {
    // Tiles are equally tall, which matters where a step has few rows, and the longest tasks go first.
    const int tile = tiles - 1 - task / kv_heads;
    const int first = rows * tile / tiles;
    const int kv_head = task % kv_heads;
    attend_prompt_tile(context, args, first_row + first, rows * (tile + 1) / tiles - first, kv_head,
                       kept != nullptr ? kept + kv_head * args.kv.chunks_per_sequence : nullptr, thread);
  });
}

}  // namespace

size_t attention_workspace_bytes(const OpLimits& limits, int threads) {
  size_t bytes = sizeof(Softmax) * 2 * kMaxTileQueries * threads;
  if (limits.sparse) bytes = std::max(bytes, block_workspace_bytes(limits.context, threads));
  for (const AttentionShape& shape : limits.attention) {
    bytes = std::max({bytes, sizeof(Softmax) * shape.heads * (limits.context / kSegmentTokens + 2),
                      choice_workspace_bytes(shape, limits.context)});
  }
  return bytes;
}

void append(Context& context, const AppendArgs& args) {
  context.threads.for_each(args.batch.row_count, [&](int row, int /*thread*/) {
    TIDEPOOL_KERNEL(context.isa, append_row)(args, row);
  });
}

void attend(Context& context, const AttendArgs& args) {
  for (int row = 0; row < args.batch.generated_rows; ++row) attend_generated_row(context, args, row);
  const size_t block_stride = static_cast<size_t>(args.kv.shape.kv_heads) * args.kv.chunks_per_sequence;
  args.batch.for_each_prompt_run([&](const PromptRun& run) {
    if (args.kept == nullptr || run.blocks == 0)
      return attend_prompt_rows(context, args, run.first_row, run.rows, nullptr);
    for (int block = 0; block < run.blocks; ++block) {
      const int first = block * kQueryBlockRows;
      attend_prompt_rows(context, args, run.first_row + first, std::min(kQueryBlockRows, run.rows - first),
                         args.kept + (run.first_block + block) * block_stride);
    }
  });
}

}  // namespace tidepool::cpu
