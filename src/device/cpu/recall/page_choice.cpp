#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "device/cpu/attention/attention_kernels.h"
#include "device/cpu/ops.h"

namespace tidepool::cpu {
namespace {

constexpr int kPagesPerTask = 256;

float log_sum_exp(const float* values, int count, size_t stride) {
  float peak = -INFINITY;
  for (int i = 0; i < count; ++i) peak = std::max(peak, values[i * stride]);
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += std::exp(values[i * stride] - peak);
  return peak + std::log(sum);
}

// log_masses is [group][candidates], and is left with each head's shares of its total.
void merge_heads(float* log_masses, int group, int candidates, float* totals, float* ranks) {
  for (int g = 0; g < group; ++g) {
    float* head = log_masses + static_cast<size_t>(g) * candidates;
    totals[g] = log_sum_exp(head, candidates, 1);
    for (int i = 0; i < candidates; ++i) head[i] -= totals[g];
  }
  for (int i = 0; i < candidates; ++i) ranks[i] = log_sum_exp(log_masses + i, group, candidates);
}

float log_share_left(const float* log_shares, std::span<const int32_t> chosen) {
  float left = 1;
  for (const int i : chosen) left -= std::exp(log_shares[i]);
  return std::log(std::max(left, 0.0F));
}

// Leaves the best `keep` candidates, ascending, in `order`.
void keep_best(float* ranks, int candidates, int keep, int32_t* order) {
  std::replace_if(
      ranks, ranks + candidates, [](float rank) { return std::isnan(rank); }, -INFINITY);
  std::iota(order, order + candidates, 0);
  std::nth_element(order, order + keep, order + candidates,
                   [&](int a, int b) { return std::pair(ranks[a], a) > std::pair(ranks[b], b); });
  std::sort(order, order + keep);
}

// log_masses is [heads][candidates].
void estimate_masses(Context& context, const ChooseArgs& args, int row, float* log_masses) {
  const int begin = args.candidates(row).begin;
  const int candidates = args.candidates(row).end - begin;
  const AttentionShape& shape = args.kv.shape;
  context.threads.for_each(ceil_div(candidates, kPagesPerTask) * shape.kv_heads, [&](int task, int /*thread*/) {
    const int kv_head = task % shape.kv_heads;
    const int first = task / shape.kv_heads * kPagesPerTask;
    const auto estimate = TIDEPOOL_KERNEL(context.isa, estimate_pages);
    estimate(args, row, kv_head, begin + first, std::min(kPagesPerTask, candidates - first),
             log_masses + static_cast<size_t>(kv_head) * shape.group() * candidates + first, candidates);
  });
}

// Writes the best candidates into each of the row's lists, after its first pages.
void choose_ranked(Context& context, const ChooseArgs& args, int row) {
  const int begin = args.candidates(row).begin;
  const int candidates = args.candidates(row).end - begin;
  const int ranked = args.candidates(row).ranked;
  const AttentionShape& shape = args.kv.shape;
  const size_t per_kv_head = static_cast<size_t>(shape.group()) * candidates;
  auto* log_masses = context.workspace.data<float>();  // [heads][candidates]
  float* all_ranks = log_masses + per_kv_head * shape.kv_heads;
  auto* orders = reinterpret_cast<int32_t*>(all_ranks + static_cast<size_t>(shape.kv_heads) * candidates);

  if (args.chunk_scores == nullptr) estimate_masses(context, args, row, log_masses);
  context.threads.for_each(shape.kv_heads, [&](int kv_head, int /*thread*/) {
    int32_t* order = orders + static_cast<size_t>(kv_head) * candidates;
    float* ranks = all_ranks + static_cast<size_t>(kv_head) * candidates;
    float* shares = log_masses + kv_head * per_kv_head;
    float totals[kMaxGroup] = {};
    if (args.chunk_scores == nullptr) {
      merge_heads(shares, shape.group(), candidates, totals, ranks);
    } else {
      const int sequence = args.batch.spans[args.batch.rows[row].span].sequence;
      const float* scores = args.chunk_scores + static_cast<size_t>(sequence) * args.kv.chunks_per_sequence;
      for (int i = 0; i < candidates; ++i) ranks[i] = scores[(begin + i) / kChunkPages];
    }
    const Recall& recall = args.recall;
    const auto noise = [&](int i) { return -std::log(page_noise_uniform(args.layer, kv_head, begin + i)); };
    for (int i = 0; i < candidates; ++i) ranks[i] += recall.noise_scale * noise(i);
    keep_best(ranks, candidates, ranked, order);

    const float bar = ranks[std::ranges::min(std::span(order, ranked), {}, [&](int i) { return ranks[i]; })];
    size_t at = (static_cast<size_t>(row) * shape.kv_heads + kv_head) * args.choice.capacity + begin;
    for (const int i : std::span(order, ranked)) {
      args.choice.log_weights[at] = recall.log_weight(noise(i), ranks[i] - bar);
      args.choice.pages[at++] = begin + i;
    }
    for (int g = 0; g < shape.group() && args.measures_unread(row); ++g, shares += candidates) {
      args.choice.unread[row * shape.heads + kv_head * shape.group() + g] =
          totals[g] + log_share_left(shares, std::span(order, ranked));
    }
  });
}

}  // namespace

size_t choice_workspace_bytes(const AttentionShape& shape, int context) {
  return sizeof(float) * (shape.heads + 2 * shape.kv_heads) * ceil_div(context, kPageTokens);
}

void choose_pages(Context& context, const ChooseArgs& args) {
  const AttentionShape& shape = args.kv.shape;
  for (int row = 0; row < args.batch.generated_rows; ++row) {
    const int position = args.batch.rows[row].position;
    const Span& span = args.batch.spans[args.batch.rows[row].span];
    const Recall::Candidates candidates = args.candidates(row);
    const bool partial = !candidates.empty();

    // A list is `older` chosen pages, then a run up to the row's own.
    const int older = partial ? candidates.begin + candidates.ranked : 0;
    const int run_first = partial ? candidates.end : shape.first_visible(position) / kPageTokens;
    const int run_pages = (span.start + row - span.first_row) / kPageTokens + 1 - run_first;
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      const size_t index = static_cast<size_t>(row) * shape.kv_heads + kv_head;
      int32_t* list = args.choice.pages + index * args.choice.capacity;
      std::iota(list, list + older, 0);
      std::iota(list + older, list + older + run_pages, run_first);
      std::fill_n(args.choice.log_weights + index * args.choice.capacity, older + run_pages, 0.0F);
      args.choice.counts[index] = older + run_pages;
    }
    if (args.choice.unread != nullptr) std::fill_n(args.choice.unread + row * shape.heads, shape.heads, kNotMeasured);
    if (older > candidates.begin) choose_ranked(context, args, row);
  }
}

}  // namespace tidepool::cpu
