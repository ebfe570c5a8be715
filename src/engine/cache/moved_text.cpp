#include "engine/cache/moved_text.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/cache/lexical_anchors.h"

namespace tidepool {
namespace {

// The end of a prompt is what the reply stands on, so it is always computed.
constexpr int kFreshTail = 16;
constexpr size_t kMaxQuestionTokens = 64;
constexpr size_t kWorthMoving = 16;  // tokens; fewer would make a reply approximate and no quicker

// Where a job's next `rows` tokens are cached. The margins show the anchors and seams of runs that cross their ends.
std::vector<KnownToken> find_known(const TextFinder& finder, const ReuseRules& rules, const Job& job, int rows) {
  const int from = std::max(0, job.computed - rules.seam_tokens - kChunkTokens);
  const int to = std::min(job.prompt_tokens, job.computed + rows + kChunkTokens);
  const std::vector<KnownToken> all = finder.find(job.root, std::span(job.tokens).subspan(from, to - from));
  return {all.begin() + job.computed - from, all.begin() + job.computed - from + rows};
}

// Indices into `known`. The last row of a step is always computed.
std::vector<int> reusable_tokens(std::span<const KnownToken> known, const ReuseRules& rules, const Job& job) {
  std::vector<int> reusable;
  for (int i = 0; i + 1 < std::ssize(known) && job.computed + i < job.prompt_tokens - kFreshTail; ++i) {
    const bool recomputed = !job.recomputed.empty() && job.recomputed[job.computed + i];
    if (known[i].node != nullptr && known[i].run >= rules.seam_tokens && !recomputed) reusable.push_back(i);
  }
  return reusable;
}

// Any known token will do in place of a new one.
std::vector<MovedToken> sources_of(std::span<const KnownToken> known, const KnownToken& any, int first_position) {
  std::vector<MovedToken> moved;
  for (const KnownToken& own : known) {
    const KnownToken& token = own.node != nullptr ? own : any;
    const int position = first_position + static_cast<int>(moved.size());
    moved.push_back({token.node->chunk * kChunkTokens + token.offset, position - token.node->begin - token.offset});
  }
  return moved;
}

std::vector<SequenceInput> spans_to_compute(const Job& job, const std::vector<bool>& computed) {
  std::vector<SequenceInput> spans;
  for (size_t begin = 0, done = 0; begin < computed.size(); ++begin) {
    if (!computed[begin]) continue;
    size_t end = begin;
    while (end < computed.size() && computed[end]) ++end;
    spans.push_back({.sequence = job.sequence,
                     .tokens = std::span(job.tokens).subspan(job.computed + begin, end - begin),
                     .skipped = static_cast<int>(begin - done)});
    begin = done = end;
  }
  return spans;
}

bool must_choose(const ReuseRules& rules, const Job& job) {
  return rules.recompute == Recompute::cacheblend && job.recomputed.empty();
}

bool weighs_apart(Runner& runner, const ReuseRules& rules, const Job& job, int rows) {
  return may_move_text(runner, job) && must_choose(rules, job) && job.computed + rows < job.prompt_tokens;
}

// `known` covers the rest of the prompt. weigh(moved, question) gets a source for each of those tokens and the last of
// them, and returns what Runner::weigh_tokens does. Without weights, the newest are computed.
template <typename Weigh>
void mark_recomputed(std::span<const KnownToken> known, const ReuseRules& rules, int step_rows, Job& job,
                     const Weigh& weigh) {
  const std::span<const Token> prompt = job.request.prompt;
  const auto is_known = [](const KnownToken& token) { return token.node != nullptr; };
  const auto found = static_cast<float>(std::ranges::count_if(known, is_known));
  const auto kept = static_cast<size_t>(found * (1 - rules.recompute_ratio));

  // The question is the new text that the prompt ends with.
  const size_t asked =
      std::min<size_t>(std::find_if(known.rbegin(), known.rend(), is_known) - known.rbegin(), kMaxQuestionTokens);
  job.recomputed =
      anchored_passages(prompt.first(prompt.size() - asked), prompt.last(asked), static_cast<size_t>(found) - kept);
  job.recomputed.resize(prompt.size());
  std::vector<int> reusable = reusable_tokens(known, rules, job);
  if (reusable.size() <= kept) return;

  if (kept > 0) {
    const auto rows = std::min<size_t>({kMaxWeighingRows, known.size(), static_cast<size_t>(step_rows)});
    const std::vector<float> weights =
        weigh(sources_of(known, known[reusable.front()], job.computed), prompt.last(rows));
    std::ranges::nth_element(reusable, reusable.begin() + static_cast<ptrdiff_t>(kept), {}, [&](int i) {
      const size_t at = job.computed + i;
      return std::pair(at < weights.size() && !std::isnan(weights[at]) ? weights[at] : INFINITY, i);
    });
  }
  for (const int i : std::span(reusable).subspan(kept)) job.recomputed[job.computed + i] = true;
}

}  // namespace

bool may_move_text(Runner& runner, const Job& job) {
  return runner.limits().moves_text && job.computed < job.prompt_tokens && job.request.read_cache &&
         !job.request.exact_only && !runner.kv().any_pageable();
}

Room room_to_weigh(Runner& runner, const ReuseRules& rules, const Job& job, int rows) {
  if (!weighs_apart(runner, rules, job, rows)) return {};
  return runner.allocator().room_needed(job.sequence, job.computed, job.prompt_tokens);
}

void choose_recomputed(Runner& runner, MemoryCache& cache, const ReuseRules& rules, Job& job, int rows) {
  if (!weighs_apart(runner, rules, job, rows)) return;
  const bool has_room = cache.make_room(room_to_weigh(runner, rules, job, rows)) == Vacancy::enough;
  const auto weigh = [&](std::span<const MovedToken> moved, std::span<const Token> question) {
    return has_room ? runner.weigh_tokens(job.sequence, moved.first(moved.size() - question.size()), question)
                    : std::vector<float>();
  };
  mark_recomputed(find_known(cache.finder(), rules, job, job.prompt_tokens - job.computed), rules,
                  runner.limits().kv.step_rows, job, weigh);
}

std::vector<SequenceInput> reuse_moved_text(Runner& runner, MemoryCache& cache, const ReuseRules& rules, Job& job,
                                            int rows) {
  const std::vector<KnownToken> known = find_known(cache.finder(), rules, job, rows);
  bool relocated = false;
  const auto weigh = [&](std::span<const MovedToken> moved, std::span<const Token> question) {
    runner.relocate_keys(job.sequence, moved);
    relocated = true;
    return runner.weigh_relocated(job.sequence, rows - static_cast<int>(question.size()), question);
  };
  if (must_choose(rules, job)) mark_recomputed(known, rules, rows, job, weigh);

  const std::vector<int> reusable = reusable_tokens(known, rules, job);
  std::vector<bool> computed(rows, true);
  if (reusable.size() >= kWorthMoving) {
    if (!relocated) runner.relocate_keys(job.sequence, sources_of(known, known[reusable.front()], job.computed));
    for (const int i : reusable) computed[i] = false;
  }
  return spans_to_compute(job, computed);
}

}  // namespace tidepool
