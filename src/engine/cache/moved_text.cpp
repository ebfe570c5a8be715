#include "engine/cache/moved_text.h"

#include <algorithm>
#include <cmath>

#include "engine/cache/cues.h"

namespace tidepool {
namespace {

// The end of a prompt is what the reply stands on, so it is always computed.
constexpr int kFreshTail = 16;
constexpr size_t kLongestQuestion = 64;
constexpr size_t kWorthMoving = 16;  // tokens; fewer would make a reply approximate and no quicker

// The question is the new text that the prompt ends with.
std::vector<bool> cues_of(const TextFinder& finder, const Job& job, float ratio) {
  const std::span<const Token> prompt = job.request.prompt;
  const std::vector<KnownToken> known =
      finder.find(job.root, prompt.last(std::min(prompt.size(), 2 * kLongestQuestion)));
  size_t size = 0;
  while (size < std::min(known.size(), kLongestQuestion) && known[known.size() - 1 - size].node == nullptr) ++size;
  std::vector<bool> cued = cued_passages(prompt.first(prompt.size() - size), prompt.last(size),
                                         static_cast<size_t>(ratio * static_cast<float>(prompt.size())));
  cued.resize(prompt.size());
  return cued;
}

std::vector<Extension> spans_to_compute(const Job& job, const std::vector<bool>& computed) {
  std::vector<Extension> spans;
  for (size_t begin = 0, done = 0; begin < computed.size(); ++begin) {
    if (!computed[begin]) continue;
    size_t end = begin;
    while (end < computed.size() && computed[end]) ++end;
    spans.push_back({.sequence = job.sequence,
                     .tokens = std::span(job.tokens).subspan(job.held + begin, end - begin),
                     .skipped = static_cast<int>(begin - done)});
    begin = done = end;
  }
  return spans;
}

}  // namespace

std::vector<Extension> reuse_moved_text(Runner& runner, const TextFinder& finder, const CacheSettings& settings,
                                        Job& job, int rows) {
  // The margins show the anchors and seams of runs that cross the ends of these rows.
  const int from = std::max(0, job.held - settings.seam_tokens - kChunkTokens);
  const int to = std::min(job.prompt_size(), job.held + rows + kChunkTokens);
  const std::vector<KnownToken> all = finder.find(job.root, std::span(job.tokens).subspan(from, to - from));
  const std::span<const KnownToken> known = std::span(all).subspan(job.held - from, rows);

  const bool blends = settings.recompute == Recompute::cacheblend;
  if (blends && job.cued.empty()) job.cued = cues_of(finder, job, settings.recompute_ratio);
  std::vector<bool> computed(rows, true);
  std::vector<int> reusable;
  for (int i = 0; i < rows - 1 && job.held + i < job.prompt_size() - kFreshTail; ++i) {
    if (known[i].node != nullptr && known[i].run >= settings.seam_tokens && !(blends && job.cued[job.held + i]))
      reusable.push_back(i);
  }
  // Seams and cued passages count towards the share that cacheblend computes.
  const auto found =
      static_cast<float>(std::ranges::count_if(known, [](const KnownToken& token) { return token.node != nullptr; }));
  const size_t kept = std::min(
      reusable.size(), blends ? static_cast<size_t>(std::floor(found * (1 - settings.recompute_ratio))) : SIZE_MAX);
  if (kept < kWorthMoving) return spans_to_compute(job, computed);

  std::vector<MovedToken> moved;
  for (int i = 0; i < rows; ++i) {
    const KnownToken& token = known[known[i].node != nullptr ? i : reusable.front()];  // any will do for a new one
    moved.push_back({token.node->chunk * kChunkTokens + token.offset, job.held + i - token.node->begin - token.offset});
  }
  const bool ranks = kept < reusable.size();
  const std::vector<float> deviations =
      runner.transplant(job.sequence, std::span(job.tokens).subspan(job.held, rows), moved, ranks);
  if (ranks)
    std::ranges::stable_sort(reusable, {}, [&](int i) { return std::isnan(deviations[i]) ? INFINITY : deviations[i]; });
  for (const int i : std::span(reusable).first(kept)) computed[i] = false;
  return spans_to_compute(job, computed);
}

}  // namespace tidepool
