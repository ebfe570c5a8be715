#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/dense_kernels.h"
#include "device/cpu/ops.h"

namespace tidepool::cpu {
namespace {

void move_token(const KvLayer& kv, int sequence, int kv_head, int from, int to) {
  const AttentionShape& shape = kv.shape;
  const std::byte* source = page_backing(kv, sequence, kv_head, from / kPageTokens);
  std::byte* target = page_backing(kv, sequence, kv_head, to / kPageTokens);
  for (int i = 0; i < shape.page_bytes() / kPageTokens; ++i)
    target[shape.byte_of(to % kPageTokens, i)] = source[shape.byte_of(from % kPageTokens, i)];
}

}  // namespace

void accept_rows(const AcceptRowsArgs& args) {
  const Span& span = args.path.span;
  int to = span.start;
  for (uint64_t left = args.path.rows; left != 0; left &= left - 1, ++to) {
    const int from = span.start + std::countr_zero(left);
    for (int kv_head = 0; kv_head < args.kv.shape.kv_heads && from != to; ++kv_head)
      move_token(args.kv, span.sequence, kv_head, from, to);
  }
}

void parent_rows(const ParentRowsArgs& args) {
  const auto width = static_cast<size_t>(args.width);
  for (int index = 0; index < args.batch.row_count; ++index) {
    const Row& row = args.batch.rows[index];
    const float* in =
        row.parent >= 0 ? args.in + row.parent * width : args.carried + args.batch.spans[row.span].sequence * width;
    const float mean_square = std::inner_product(in, in + width, in, 0.0F) / static_cast<float>(width);
    const float scale = 1 / std::sqrt(mean_square + args.epsilon);
    for (size_t i = 0; i < width; ++i) args.out[index * width + i] = in[i] * scale * args.norm[i];
  }
}

void top_tokens(Context& context, const TopTokensArgs& args) {
  context.threads.for_each(args.rows, [&](int row, int /*thread*/) {
    const float* logits = args.logits + static_cast<size_t>(row) * args.vocabulary;
    const float largest = TIDEPOOL_KERNEL(context.isa, largest_value)(logits, args.vocabulary);
    const float total =
        largest + std::log(TIDEPOOL_KERNEL(context.isa, total_weight)(logits, args.vocabulary, largest, 1));
    if (args.log_totals != nullptr) args.log_totals[row] = total;
    const int count = std::min(args.count, args.vocabulary);
    const std::span<DraftCandidate> best(args.out + static_cast<size_t>(row) * args.count, count);
    const auto candidate = [&](Token token) {
      return DraftCandidate{token, std::fmax(logits[token] - total, -INFINITY)};
    };
    for (Token token = 0; token < count; ++token) best[token] = candidate(token);
    auto worst = std::ranges::max_element(best, is_likelier);
    for (Token token = count; token < args.vocabulary; ++token) {
      if (!(logits[token] - total > worst->logprob)) continue;
      *worst = candidate(token);
      worst = std::ranges::max_element(best, is_likelier);
    }
  });
}

}  // namespace tidepool::cpu
